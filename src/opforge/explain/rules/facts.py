"""What rules can ask about an error, whichever tool reported it. An unknown fact is ""."""

import posixpath
import re
from collections.abc import Callable, Mapping

from opforge.binaries.demangle import demangle
from opforge.explain.diagnostic import MAX_MESSAGE, Diagnostic
from opforge.explain.rules import tables
from opforge.explain.rules.owners import owner
from opforge.explain.rules.phrases import compile_pattern


class Facts:
    def __init__(self, diagnostic: Diagnostic, log_start: str, known: Mapping[str, str] = {}):
        self.diagnostic = diagnostic
        self.log_start = log_start
        self._known = dict(known)

    def __getitem__(self, name: str) -> str:
        if name not in self._known:
            self._known[name] = FACTS[name](self) if name in FACTS else ""
        return self._known[name]

    def knowing(self, groups: Mapping[str, str]) -> "Facts":
        return Facts(self.diagnostic, self.log_start, {**self._known, **groups})


Fact = Callable[[Facts], str]


def _found_in(sources: str, *patterns: str) -> Fact:
    """What the first pattern to match captures, trying these facts in turn."""
    compiled = [compile_pattern(pattern) for pattern in patterns]

    def fact(facts: Facts) -> str:
        matches = (each.search(facts[name]) for name in sources.split() for each in compiled)
        return next((match[1] for match in matches if match), "")

    return fact


def _looked_up(source: str, table: Mapping[str, str]) -> Fact:
    def fact(facts: Facts) -> str:
        return next((text for key, text in table.items() if re.match(key, facts[source])), "")

    return fact


def _file(facts: Facts) -> str:
    place = facts.diagnostic.place
    return posixpath.normpath(place.file.replace("\\", "/")) if place else ""


def _header(facts: Facts) -> str:
    name = (facts["missing_file"] or facts["stated_header"]).replace("\\", "/")
    return "" if re.search(r"\.(?:c|cc|cpp|cu|o|so|a|txt|py|d)$", name) else name


_FETCHED = re.compile(
    r"-packages/|/pip-(?:install|req-build)-|/(?:sdists|git)-v\d|/\.cache/|/nix/store/"
    r"|/(?:envs/[^/]+|\w*(?:conda|forge)\d?)/lib/"
)


def _foreign(facts: Facts) -> str:
    """The path, if the failing source or binary came with a package and is not the user's."""
    if not facts["file"]:
        path = facts["binary_path"]
    else:
        path = facts.diagnostic.unit or ("" if facts["owner"] else facts["file"])
    return path if _FETCHED.search(path.replace("\\", "/")) else ""


def _previous_owner(facts: Facts) -> str:
    """Whose file has the earlier of two declarations that collide."""
    notes = facts.diagnostic.notes
    return next((owner(place.file) for place, text, _ in notes if "previous" in text), "")


def _qualifier(facts: Facts) -> str:
    """A qualifier that only one of two colliding declarations has."""
    diagnostic = facts.diagnostic
    earlier = [source for _, text, source in diagnostic.notes if "previous" in text]
    if not earlier or not diagnostic.quote:
        return ""
    one, other = (
        set(re.findall(r"\b__\w+__\b", text)) for text in (earlier[0], diagnostic.quote[0])
    )
    return min((one ^ other) - {"__restrict__"}, default="")


def _vendored_folder(facts: Facts) -> str:
    """A vendored folder on the include path that is named like the missing header."""
    stem = re.split(r"[/.]", facts["header"].lower())[0].replace("_", "")
    folders = re.findall(
        rf"(?:-I|-isystem )(?:\S{{0,300}}?/)?((?:{tables.VENDOR_FOLDERS})/[\w.-]+)", facts["nearby"]
    )
    named = (each for each in folders if re.sub("[-_]", "", each.split("/")[1].lower()) == stem)
    return next(named, "")


_PATH = r"[^\s':]{1,300}"
_HEADER = r"[\w./-]{1,200}\.(?:h|hpp|cuh)\b"
_LIBRARY = r"lib[\w+-]{1,100}(?:\.so(?:\.\d+)*|[\d.]*\.dylib)|[\w+-]{1,100}\.dll"
_EVERYWHERE = "nearby log_start"

FACTS: dict[str, Fact] = {
    # The error and its surroundings.
    "message": lambda facts: facts.diagnostic.message,
    "details": lambda facts: "\n".join([facts["message"], *facts.diagnostic.details]),
    "error": lambda facts: facts["message"] if facts.diagnostic.fatal else "",
    "last_line": lambda facts: facts["message"] if facts.diagnostic.ends_log else "",
    "nearby": lambda facts: facts.diagnostic.nearby,
    "line": lambda facts: facts.diagnostic.line[:MAX_MESSAGE],
    "log_start": lambda facts: facts.log_start,
    "context": lambda facts: f"{facts['nearby']}\n{facts['log_start']}",
    "file": _file,
    "owner": lambda facts: owner(facts["file"]) if facts["file"] else "",
    "previous_owner": _previous_owner,
    "unit": lambda facts: posixpath.basename(facts.diagnostic.unit),
    "qualifier": _qualifier,
    "function": _found_in("details", r"\n.{0,200}?\b([A-Za-z]\w*)\("),
    "component": _found_in("file", r"/(?:impl|lib|adv_api)/(\w+)/(?!.*/(?:impl|lib)/)"),
    # What is missing.
    "missing_file": _found_in(
        "message",
        rf"error: ({_PATH}): ?(?:No such file|没有那个|Aucun fichier|Datei oder Verz|No existe)",
        rf"错误: ?({_PATH}): ?没有那个",
        rf"error: (?:include file )?'({_PATH})' not found",
        rf"'({_PATH})' file not found",
        rf"({_PATH}\.(?:h|hpp|cuh))'?(?:: No such file| file not found)",
        r"^((?:cuda|nv)/[\w/]+): No such file",
        rf"(?:[Cc]annot|could not) open (?:include|source) file:? '?({_PATH}\w)",
        rf"C1083: [^']{{0,60}}'({_PATH})'",
        rf"error: ({_PATH}\.(?:h|hpp|cuh)): ",
    ),
    "stated_header": _found_in(
        "error",
        rf"(?<![\w./-])({_HEADER})>?(?: header)?(?: file)?{{absent}}",
        rf"(?:{{cannot_find}}|[Mm]issing )(?:header )?(?:file )?['<]?({_HEADER})",
    ),
    "header": _header,
    "header_name": lambda facts: posixpath.basename(facts["header"]),
    "vendored_folder": _vendored_folder,
    "link_library": _found_in(
        "message",
        r"(?:cannot find|unable to find library|library not found for|找不到) -l:?([\w.+-]*\w)",
        r"ld: library '([\w.+-]+)' not found",
        rf"(?i:link(?:er|ing)? error): ({_LIBRARY}){{absent}}",
        r"mold: \w+: library not found: ([\w.+-]+)",
        r"ld(?:\.\w+)?: (?:error: )?cannot open (?:\S{0,300}/)?lib([\w+-]+)\.(?:so|a)\b",
        r"(?:lld-link: error: could not open|nvlink \w+ : Could not find (?:library|input file))"
        r" '(?:[^']{0,300}[\\/])?([\w.+-]+)'",
        r"(?:cc|\+\+|clang)[\w.-]*: error: (?:no such file or directory: ')?"
        r"\S{0,300}/lib([\w+-]+)\.(?:so|a)\b",
        r"ld(?:\.\w+|\.exe)?: (?:cannot find|找不到) (?:\S{0,300}/)?(lib[\w.+-]+)",
        r"LNK(?:1181|1104): [^']{0,60}'(?:[^']{0,300}[\\/])?([\w.+-]+\.lib)'",
        r"(?:ld|gold|bfd): (?:error: )?cannot find (?:\S{0,300}/)?([\w.+-]+\.(?:so|a|o))\b",
        r"/lib([\w+-]+)\.(?:so|a)[\d.]*', needed by",
        r"No rule to make target '\S{0,300}/lib([\w+-]+)\.(?:so|a)",
        r"(?:ld|gold|bfd): cannot find .{0,100} -l([\w.+-]*\w)",
        r"nvlink \w+ : Could not open input file '(?:\S{0,300}/)?lib([\w+-]+)\.",
    ),
    "library": _found_in(
        "message",
        r"(?<![\w.+-])([\w.+-]{1,200}): (?:cannot open shared object|无法打开共享)",
        r"Library not loaded: '?(?:\S{0,300}/)?([\w.+-]+)",
        r"(?i:(?:(?:failed|unable) to|cannot|could not|can't) (?:dl)?(?:load|open))"
        r"(?: [\w ]{0,24})?:? '?(?:\S{0,300}[\\/])?(lib[\w+-]+\.so[\d.]*\b|[\w+-]+\.dll)"
        r"(?!.*(?:undefined symbol|version '|: \S*lib\w+\.so))",
        r"(?:Could not locate |which depends on ')([\w+-]+\.dll)",
        r"Could not (?:load (?:dynamic )?library|find module) '?(?:[^']{0,300}[\\/])?([\w.+-]*\w)",
        r"Error loading (?:shared library |')(?:[^']{0,300}[\\/])?([\w.+-]+)(?:: No such|' or one)",
        rf"\b({_LIBRARY})(?:(?: =>)?{{absent}}|, needed by \S+ not found)",
        rf"(?:{{cannot_find}}|[Mm]issing )(?:[\w ]{{0,24}}:? '?)?({_LIBRARY})",
        r"Error loading '?([\w.+-]+\.dll)'?$",
        r"Unable to load any of \{(lib[\w+-]+\.so\.\d+)",
        r"(?:Library|Unable to load any of) \{?(lib[\w.+-]+|[\w.+-]+\.dll)(?: is not found|,)",
        r"\b(lib[\w+-]{1,60}\.so)\S{0,20} (?:not found in the system path|cannot found|missing)",
    ),
    "raw_symbol": _found_in(
        "message",
        r"undefined symbol: '?(_Z[\w.$@]*\w|\w+(?![\w:(<]))",
        r"undefined (?:hidden |protected )?symbol: (.{1,1000})",
        r"[Uu]ndefined symbol:? '?(\w+::[^']{1,900}|_\w+|[a-z]+[A-Z_]\w+)",
        r"hidden symbol '([^']+)' isn't defined",
        r"[Uu]ndefined references? to (?:symbol )?'([^']+)",
        r"undefined reference to ((?:void )?\w+::[^']{1,900}|[a-z]+[A-Z_]\w+)",
        r"unresolved external symbol '(?:__declspec\(\w+\) )?(?:[^'(]{0,300}__cdecl )?([^']+)",
        r"unresolved external symbol (?:__imp_)?(\S+)",
        r"LNK20(?:01|19): [^']{0,60}'(?:[^']{0,300}__cdecl )?([^']+)",
        r"LNK2001: .{0,60} (?:__imp_)?(\w+)$",
        r"(?:Symbol not found: |symbol not found in flat namespace ')_(\w+)",
        r"Undefined symbols for architecture \w+: '([^']+)",
        r"Unresolved extern function '([^']+)",
        r"symbol (\w+),? version \S+ not defined in file",
        r"Cannot load symbol (\w+)",
        r"Error relocating \S+ (\w+): symbol not found",
        r"对'([^']+)'未定义的引用",
    ),
    "symbol": lambda facts: demangle(facts["raw_symbol"]),
    "linking": _found_in(
        "message",
        r"^(?!.*\.so[\d.]*: (?:error: )?undefined).*?"
        r"([Uu]ndefined reference|LNK20|(?:ld|lld|mold): error|Undefined symbols for|未定义的引用"
        r"|hidden symbol)",
    ),
    "symbol_name": lambda facts: tables.bare_name(facts["symbol"]),
    "short_symbol": lambda facts: tables.shorten(facts["symbol"]),
    "binary": _found_in(
        "message",
        r"required by (?:\S{0,300}/)?([\w.+-]+)",
        r"(?<![\w.+-])(?!error:)([\w.+-]{1,200}): (?:undefined symbol|symbol \w+,? version)",
    ),
    "binary_path": _found_in(
        "message",
        rf"({_PATH}): (?:undefined symbol|symbol \w+,? version)",
        r"required by ([^\s')]{1,300})",
    ),
    "path": _found_in("message", r"(?:^|[ '])((?:/|[A-Z]:\\)[^\s':,]{1,300})(?!.* '?/)"),
    # Clues to how the build was run, and whose code it is.
    "foreign": _foreign,
    "in_torch": _found_in("binary_path", r"/(torch|nvidia)/(?:\w+/)?lib/"),
    "isolated": _found_in(
        _EVERYWHERE,
        r"(pip-build-env-|builds-v\d[/\\]\.tmp\w+[/\\][Ll]ib|Installing build dependencies)",
        r"(problem with the package or the build environment)",
    ),
    "bundled_ptxas": _found_in("nearby", r"(triton.{1,30}bin.ptxas|Triton PTX codegen|PTXASError)"),
    "lone_ptxas": _found_in("message", r"(ptxas-blackwell|for option 'gpu-name')"),
    "importing_torch": _found_in("nearby", r"(from torch\._C import|/torch/_C\.cpython)"),
    "windows": _found_in("nearby", r"(\b[A-Z]:[\\/]|\.(?:dll|pyd|exe)\b|LNK\d{4})"),
    "macos": _found_in("message", r"(\.dylib|-darwin\.so)\b"),
    # Versions and settings, from anywhere that the log gives them.
    "cuda": _found_in(
        _EVERYWHERE,
        r"Cuda compilation tools, release (\d+\.\d+)",
        r"CUDA compiler identification is NVIDIA (\d+\.\d+)",
        r"detected CUDA version \((\d+\.\d+)",
        r"(?:/cuda-|CUDA[\\/]v)(\d+\.\d+)",
    ),
    "gcc": _found_in(
        _EVERYWHERE, r"CXX compiler identification is GNU ([\d.]*\d)", r"/include/c\+\+/(\d[\d.]*)/"
    ),
    "torch": _found_in(
        _EVERYWHERE, r"(?:torch\.__version__ *= *|\btorch==|PyTorch version: )(\d[\w.+]{0,30}\w)"
    ),
    "python": _found_in(_EVERYWHERE, r"python(3\.\d+)"),
    "cann": _found_in("file " + _EVERYWHERE, r"(?:ascend-toolkit/|/cann-)(\d[\w.]{0,30})"),
    "cann_root": _found_in(_EVERYWHERE, r"(?<![\w./-])(/[\w./-]{0,200}?/ascend-toolkit)/"),
    "std": _found_in(_EVERYWHERE, r"(?m)^.*[-/]std[=:](?:c|gnu)\+\+(\d\w)"),
    "jobs": _found_in(_EVERYWHERE, r"MAX_JOBS=(\d+)", r"(?:[ ']-j|--parallel)(?:', '|[ =])?(\d+)"),
    "project": _found_in(
        _EVERYWHERE,
        r"Failed (?:building wheel for|to (?:download and )?build) [`']?(\w[\w.-]*)",
        r"/pip-install-\w+/([\w.-]+)_\w+/",
        r"\A(?s:.*)Collecting (\w[\w.-]*)",
    ),
    # What follows from the above.
    "provider": _looked_up("header", tables.HEADER_PROVIDERS),
    "link_provider": _looked_up("link_library", tables.LIBRARY_PROVIDERS),
    "package_hint": _looked_up("package", tables.PACKAGE_HINTS),
    "link_flag": _looked_up("symbol", tables.SYMBOL_LIBRARIES),
    "third_party": _looked_up("symbol_name", tables.THIRD_PARTY_SYMBOLS),
    "sdk": _looked_up("api", tables.SDK_PREFIXES),
    "arch_since": _looked_up("arch", tables.FIRST_CUDA_FOR_ARCH),
    "arch_until": _looked_up("arch", tables.CUDA_THAT_DROPPED_ARCH),
    "feature_arch": _looked_up("feature", tables.ARCH_FOR_INSTRUCTION),
    "replacement": _looked_up("api", tables.TORCH_REPLACEMENTS),
    "gcc_for_glibcxx": _looked_up("version", tables.FIRST_GCC_FOR_GLIBCXX),
}
