"""Dependency tracking: the files that a build read, and the paths that would shadow them.

The tools are asked where they can say: the compiler for its headers and search path, the linker for
its inputs. What they leave out is taken from the command line. Recording too much costs at worst a
needless build, so the order of a search path is never relied on.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from opforge.build import inputs
from opforge.build.inputs import Inputs, Stamp
from opforge.build.recipe import INCLUDE, Compiler
from opforge.build.scratch import Scratch
from opforge.digests import key_of

_SYSTEM_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/include")
_HEADER_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_HEADER_FOLDER = r"-I|-isystem|-iquote|-idirafter|--include-directory|--(?:system-)?include-path"
_LIBRARY_FOLDER = r"-L|-B|--library-path"
_NAMED_FILE = re.compile(r"(?:@|-T|-include|-imacros)?(.*)", re.DOTALL)
_OPTIONS_FILE = ("--options-file", "-optf", "--config")
_UNLISTED = re.compile(rb'(?:__has_include(?:_next)?\s*\(|\.incbin)\s*\\?[<"]([^>"\\\n]+)')
"""Files that a source depends on, and that a dependency file leaves out."""
_COMPILER_NAME = re.compile(r"(.+-)?(cc|gcc|[cg]\+\+|clang(\+\+)?|nvcc|hipcc)(-[\d.]+)?")
_MAX_SCRIPT_BYTES = 1 << 20


class InputTracker:
    """Collects the files and programs that each step of one build uses, as its Inputs."""

    def __init__(
        self,
        scratch: Scratch,
        compiler: Compiler,
        own_folders: Iterable[Path],
        generated: Mapping[str, str],
    ) -> None:
        self._scratch, self._compiler, self._generated = scratch, compiler, generated
        self._generated_read: dict[str, str] = {}
        self._started_ns = scratch.now_ns()
        self._headers: set[str] = set()
        self._linked: set[str] = set()
        self._named: set[str] = set()
        """Files that flags name or that the tools look for, whether or not they are there."""
        self._header_folders = set(_entries(*_HEADER_PATHS))
        self._library_folders = set(_entries("LIBRARY_PATH"))
        self._library_names: set[str] = set()
        self._programs: dict[str, Stamp] = {}
        home = compiler.toolchain.home
        tools = [*_SYSTEM_FOLDERS, *([home] if home and home != Path("/usr") else [])]
        self._folders = {f"{folder}/": True for folder in tools}
        self._folders |= {f"{folder}/": False for folder in (INCLUDE, *own_folders)}

    def before_compiling(self, flags: Sequence[str]) -> None:
        """Learn the toolchain's programs and folders, and have ccache count the programs too."""
        platform, toolchain = self._compiler.platform, self._compiler.toolchain
        self.flags([*toolchain.compiler[1:], *toolchain.host_compiler[1:], *flags])
        for name in platform.compiler_variables:
            self.flags(os.environ.get(name, "").split())
        for name in (toolchain.compiler[0], toolchain.host_compiler[0], "as", "ld"):
            self._program(name)
        if home := toolchain.home:
            self._header_folders.add(f"{home}/include")
            for part in platform.compiler_parts:
                self._program(f"{home}/{part}")
        own_flags = flags if toolchain.compiler == toolchain.host_compiler else ()
        probe = [*toolchain.host_compiler, *own_flags, "-xc++", "-E", "-v", "-", "-o", "probe.ii"]
        self._read_probe(self._scratch.ask(probe)[1])
        stamps = [*self._programs.values(), *map(inputs.stamp, sorted(self._named))]
        identity = key_of(*sorted(each.contents for each in stamps if each))
        self._scratch.variables["CCACHE_COMPILERCHECK"] = f"string:{identity}"

    def flags(self, flags: Iterable[str]) -> None:
        words = list(self._words(flags, frozenset()))
        self._header_folders.update(self._outside(_values(_HEADER_FOLDER, words)))
        self._library_folders.update(self._outside(_values(_LIBRARY_FOLDER, words)))
        self._library_names.update(_values("-T|--script", words))
        for name in _values("-l|--library", words):
            self._library_names.update(_library_files(name))
        for name in _values("-fuse-ld", words):
            self._program(name if "/" in name else f"ld.{name}")
        paths = self._outside(_NAMED_FILE.sub(r"\1", word) for word in words)
        self._named.update(path for path in paths if not os.path.isdir(path))

    def compiled(self, depfile: Path) -> None:
        paths = read_depfile(os.fsdecode(depfile.read_bytes()))
        self._headers.update(self._outside(paths))
        names = {os.path.normpath(path).removeprefix(f"{self._scratch.folder}/") for path in paths}
        for name in names.intersection(self._generated):
            self._generated_read[name] = key_of(self._generated[name])

    def configured(self, scripts: Iterable[str]) -> None:
        self._named.update(self._outside(scripts))

    def linked(self, trace: str) -> None:
        """Takes the output of --trace, in which some linkers write ARCHIVE(MEMBER)."""
        for line in set(trace.splitlines()):
            paths = self._outside({line, *re.split(r"[()]", line)})
            self._linked.update(filter(os.path.isfile, paths))

    def inputs(self, outputs_allowed: bool) -> Inputs | None:
        """None if a file changed during the build.

        With `outputs_allowed`, one that only a flag names is taken to be a map or report.
        """
        wanted = self._named | set(self._library_shadows())
        shadows = set(self._header_shadows(wanted))
        read = self._headers | self._linked
        stamps = {path: inputs.stamp(path, self._is_tools(path)) for path in read | wanted}
        files = {path: each for path, each in sorted(stamps.items()) if each}
        absent = _absent((wanted | shadows) - read)
        found = Inputs(files, absent, self._programs, self._folders, self._generated_read)
        changed = found.changed_between(self._started_ns, self._scratch.now_ns())
        if changed & read or (changed and not outputs_allowed):
            return None
        for path in changed:
            del files[path]
        return found

    def _read_probe(self, said: str) -> None:
        """What GCC and Clang print for -v."""
        listed = re.search(r'^#include "\.\.\." search(.*)^End of search', said, re.M | re.S)
        headers = re.findall(r"^ (.+)", listed[1] if listed else "", re.M)
        headers += re.findall(r'^ignoring nonexistent directory "(.+)"', said, re.M)
        variables = dict(re.findall(r"^(COLLECT_GCC|\w+_PATH)=(.+)", said, re.M))
        libraries = variables.get("LIBRARY_PATH", "").split(":")
        for known, folders in ((self._header_folders, headers), (self._library_folders, libraries)):
            named = set(map(os.path.realpath, known))
            for folder in self._outside(folders):
                known.add(folder)
                real = os.path.realpath(folder)
                if real not in named and not real.startswith("/usr/local/"):
                    for spelling in (folder.rstrip("/"), real):
                        self._folders.setdefault(f"{spelling}/", True)
        proper = re.findall(r'^ "?(/.+?)"? (?:-E|-cc1) ', said, re.M)
        for name in (variables.get("COLLECT_GCC"), *proper):
            self._program(name or "")
        for folder in self._outside(variables.get("COMPILER_PATH", "").split(":")):
            for name in ("as", "ld"):
                self._program(os.path.join(folder, name))

    def _program(self, name: str) -> None:
        """Record a program, and the compilers that it hands over to if it is a script."""
        path = inputs.find_program(name) if name and name not in self._programs else None
        if path and (found := inputs.stamp(path, of_toolchain=True)):
            self._programs[name] = found
            if (text := _script(path)).startswith("#!"):
                for word in re.findall(r"""(?<=")/[^"\n$]+(?=")|[^\s"'=;()]+""", text):
                    if word.startswith("/") or _COMPILER_NAME.fullmatch(word):
                        self._program(word)

    def _words(self, flags: Iterable[str], within: frozenset[str]) -> Iterator[str]:
        """Flags cut into their options and values, with response files opened."""
        previous = ""
        for flag in flags:
            passed_on = flag.startswith(("-Wl,", "-Wp,", "-Wa,", "-X")) or previous.startswith("-X")
            for part in flag.split(",") if passed_on else [flag]:
                option, _, value = part.partition("=")
                split = re.fullmatch(r"-[\w-]+", option) and value
                for word in [option, *self._words([value], within)] if split else [part]:
                    yield word
                    if word.startswith("@") or previous in _OPTIONS_FILE:
                        for path in set(self._outside([word.removeprefix("@")])) - within:
                            yield from self._words(_split(_script(path)), within | {path})
                    previous = word

    def _header_shadows(self, wanted: set[str]) -> Iterator[str]:
        """Each header's name in every folder that is searched. Adds to the files `wanted`."""
        own = [path for path in self._headers if not self._is_tools(path)]
        # A name in quotes is first looked for beside the file that includes it.
        beside = {os.path.dirname(path) for path in own}
        folders = {folder.rstrip("/") for folder in self._header_folders | beside}
        prefixes = {f"{name}/" for folder in folders for name in (folder, os.path.realpath(folder))}
        names = {p.removeprefix(s) for p in self._headers for s in prefixes if p.startswith(s)}
        for path in own:
            wanted.add(f"{path}.gch")
            for name in map(os.fsdecode, _UNLISTED.findall(_contents(path))):
                wanted.update(os.path.join(folder, name) for folder in folders)
                wanted.update(self._outside([name]))
        return (f"{folder}/{name}" for folder in folders for name in names)

    def _library_shadows(self) -> Iterator[str]:
        """Each library's names in every folder that is searched, and what scripts mention."""
        names = set(self._library_names)
        for path in self._linked:
            stem = re.fullmatch(r"lib(.+)\.(?:so|a)", name := os.path.basename(path))
            names.update(_library_files(stem[1]) if stem else [name])
        folders = self._library_folders | set(map(os.path.dirname, self._linked))
        folders = {os.path.realpath(f) if self._is_tools(f"{f}/") else f for f in folders}
        paths = [*self._named, *(os.path.join(f, name) for f in folders for name in names)]
        for path in paths:  # Grows as it is read.
            if not self._is_tools(path):
                for name in re.findall(r'\bINCLUDE\s+"?([^\s"]+)', _script(path)):
                    paths += {os.path.join(folder, name) for folder in folders}.difference(paths)
            yield path

    def _outside(self, paths: Iterable[str]) -> Iterator[str]:
        return filter(None, map(self._scratch.outside, paths))

    def _is_tools(self, path: str) -> bool:
        return inputs.is_toolchains(path, self._folders)


def read_depfile(text: str) -> list[str]:
    """The prerequisites of the first rule in a compiler's make-style dependency file."""
    rule = text.replace("\\\n", " ").partition("\n")[0].partition(":")[2]
    words = re.findall(r"(?:\\ |[^ \t])+", rule)
    return [re.sub(r"\\([ #:])", r"\1", word).replace("$$", "$") for word in words]


def _entries(*variables: str) -> Iterator[str]:
    for name in variables:
        yield from filter(os.path.isabs, os.environ.get(name, "").split(os.pathsep))


def _values(option: str, words: Sequence[str]) -> Iterator[str]:
    """An option's values, whether joined to it or in the next word."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if match := re.fullmatch(f"(?:{option})(.*)", word, re.DOTALL):
            yield match[1] or following


def _library_files(name: str) -> list[str]:
    return [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]


def _contents(path: str, limit: int = -1) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(limit)


def _script(path: str) -> str:
    """A file's text, or nothing if it is absent or binary."""
    return "" if b"\0" in _contents(path, 256) else os.fsdecode(_contents(path, _MAX_SCRIPT_BYTES))


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def _absent(paths: Iterable[str]) -> dict[str, list[str]]:
    """For each path that does not exist, its first missing name, under the folder that lacks it."""
    listings: dict[str, frozenset[str] | None] = {}
    absent: dict[str, set[str]] = {}

    def lacks(folder: str, name: str) -> bool:
        """Whether the name, or a folder on the way to it, is missing."""
        if folder not in listings:
            listings[folder] = None
            if folder == "/" or not lacks(*_parts(folder)):
                usable = os.path.isdir(folder) and os.access(folder, os.R_OK)
                listings[folder] = frozenset(os.listdir(folder)) if usable else None
        if (listing := listings[folder]) is None:
            return True
        if name in listing or name in ("", ".", ".."):
            return False
        absent.setdefault(folder, set()).add(name)
        return True

    for path in paths:
        lacks(*_parts(path))
    return {folder: sorted(names) for folder, names in sorted(absent.items())}


def _parts(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return folder or "/", name
