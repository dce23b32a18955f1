"""Parses one alarming line, with the notes, quoted source and include chain that belong to it."""

import enum
import itertools
import re
from functools import cached_property
from typing import NamedTuple

from opforge.explain.lines import read_line
from opforge.explain.scan import UV_REASON, Window, of_job

MAX_MESSAGE = 1500
"""Patterns see this many characters of a message."""
_CLOSING_LINES = 3
"""A program may print this many lines of advice between its complaint and its end."""


class Severity(enum.Enum):
    ERROR = enum.auto()
    ECHO = enum.auto()
    """A build tool says that a step failed, but not why."""
    WARNING = enum.auto()
    PLAIN = enum.auto()
    """Nothing marks it as an error, so it is one only if a rule knows it."""
    NONE = enum.auto()


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


_PLACE = (
    r'"?(?P<file>\S.{0,4000}?)'
    r'(?:(?::|", line )(?P<line>\d{1,9})(?::\d+)?|'
    r"\((?P<row>\d{1,9})(?:, ?\d+)?\) ?(?:\(col\. \d+\))?)"
)
_LOCATED = re.compile(
    rf"{_PLACE}[:\uff1a] *(?:(?:fatal|catastrophic|internal(?: compiler)?) |致命)?"
    r"(?P<level>[Ee]rror|warning|note|remark|错误|警告|附注)"
    r"(?: #?[A-Z]{0,4}\d+(?:-D)?)? ?[:\uff1a]"
)
_AFTER_QUOTE = re.compile(rf"detected during|{_LOCATED.pattern}")
_INCLUDED = re.compile(rf"(?:In file included )?from {_PLACE}[:,]$")
_REQUIRED = re.compile(rf"{_PLACE}: +(?:recursively )?required (?:from|by)")
_INSTANTIATED = _any(
    r"note: in instantiation of",
    r"note: see reference to",
    r"note: while (?:substituting|checking)",
)
_AT_LINE = re.compile(r"at line (?P<line>\d{1,9}) of (?P<file>\S+)$")
_CMAKE = re.compile(r"CMake (?P<level>Error|(?:Deprecation )?Warning)\b")
_CMAKE_END = _any(
    r"-- ", r"Call Stack", r"CMake (?:Error|Warning|Dep)", r"Traceback", r"\S*make\b.*\*\*\*"
)
_PROGRESS = re.compile(r"\[ *\d+(?:%|/\d+)\] (?!.*(?:error:|: fatal))")
_GUTTER = re.compile(r"(?:\d+|\+\+\+)? *\|(?![█▏▎▍▌▋▊▉])")
_CARET = re.compile(r"\|?[ ~]*\^[ ~^]*$")
_EXCEPTION = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception)(?::|$|\([\"'])")
_BARE_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception):$")
_RAISE = re.compile(r"raise ([\w.]+)\(f?[\"']")
_QUIET_EXCEPTION = re.compile(r"(?:\w+\.)*[A-Z][a-z]\w+(?:: |$)")
_FAILURE = re.compile(
    r"(?i)\b(?:fail(?:ed|s)? (?:to|with)|(?<!\d )failed(?::|$)|error\b|cannot|can't|could not"
    r"|unable to|not (?:found|supported)|undefined|unsupported|can not|out of resource"
    r"|truncated to fit|multiple definition|redefinition of|conflicting (?:decl|types)|is ambiguous"
    r"|too long|incompatible arch|assertion .* failed|not (?:being )?(?:compiled|built) with"
    r"|(?-i:[A-Z]{3,}_(?:ERROR_|STATUS_(?!SUCCESS))|[a-z]+Error[A-Z]|\w+Error: |WinError))"
)
_CARRIES_ON = re.compile(
    r"(?i)fall(?:ing|s)? ?back|\b(?:skipp|disabl|ignor|continu|default)(?:ing|ed)\b|\boptional"
    r"|(?:[,;.-] |will )(?:us(?:e|ing)|(?:not )?building|running|installing|compiling)\b"
    r"|\bwill (?:not )?be\b|\b(?:switching|reverting) to|used instead|left out|(?-i:\bINFO\b)"
    r"|\b(?:0|no) (?:errors?|fail)|(?:errors?|failed)[:=] ?0\b|error[:= ]+\d+(?:\.\d|e-)"
)
_FINISHED = re.compile(
    r"(?i)\b(?:done|finished|complete|success\w*|passed|ok|ready|wrote|serving|listening)\b|100%"
)
_CRASH = _any(
    r".{0,200}\(core dumped\)|Segmentation fault|Abort(?:ed$| trap)|terminate called",
    r"Illegal instruction|SIG(?:SEGV|ILL|ABRT|BUS)\b",
    r"double free or|free\(\): invalid|std::bad_alloc",
)
_COMPILER_SAYS = re.compile(
    r"(?:\S*[/-])?(?:\w*cc|\w+\+\+|clang|cc1\w*|ld|ptxas|nvlink)\b[^:]{0,40}:"
)
_WORDS = re.compile(r"[A-Za-z][\w=.']*[:,;]? [\w(']|[a-z]+\.?$")
_PROSE = re.compile(r"[a-z]+ [a-z]+ ")
_TOOL_SAYS = re.compile(r"\S*(?:/|\bld)\S*: \S|Killed$|\[|\S+ +-\w")
_CUT_SHORT = re.compile(
    r" (?:in|of|to|for|from|at|by|with|is|no|not|named|type|namespace|identifier|file|symbol|module"
    r"|member|attribute|name|option|architecture|loading|library|version|find|load|open"
    r"|undefined|shared|class|be|it|too|the|this)$"
)
_PREDICATE = re.compile(r"(?:is|was|has|does|not|from|in|or) \w|\(or ")
_SOURCE_FILE = re.compile(r"\.(?:c|cc|cpp|cxx|cu|hip|asc|cce|xpu|mu|mm)$")
_QUOTES = str.maketrans('\u2018\u2019`\u201c\u201d"\uff1a', "'''''':")

_HARMLESS = _any(
    r"(?:raise|except|assert|if|elif|return|print|echo|def|import|File) |class \w",
    r"(?:warnings\.warn|print|logger\.\w+)\(|[\w.]+ = f?[\"']|\"{3}",
    r"(?!#error)[#$+] ?\w|//|copying |creating |adding |inflating: |byte-compiling ",
    _PROGRESS.pattern,
    r"-- (?:Looking for|Performing Test|Check|Detecting|Installing|Up-to-date)|checking ",
    r"(?:In file included )?from \S+:\d",
    r"(?i:note|hint|help): ",
    r"fatal: (?:not a git repo|No names found|[Nn]o tag exactly|No annotated tags)",
    r"ERROR: pip's dependency resolver|Requirement already satisfied",
    r"\S*make\S*: .*\(ignored\)$",
)
_ECHO = _any(
    r"\S*make(?:\.exe)?(?:\[\d+\])?: \*\*\* (?!No rule)",
    r"ninja: build stopped|FAILED: |compilation terminated|\S+: recipe for target",
    r"\d+ (?:warnings? and \d+ )?(?:catastrophic )?errors? (?:generated|detected)",
    r"\S*(?:collect2|clang|gcc|\+\+)\S*: (?:fatal )?error: (?:ld returned|\S+ command failed)",
    r"(?:fatal error: too many errors|Error limit reached|cc1\w*: (?:all|some) warnings being)",
    r"\S+ : fatal error LNK1120|.{0,300}error MSB(?:3721|6006|8066|3073)|NMAKE : fatal error",
    r"-- Configuring incomplete|CMake Error at \S+\.(?:o|obj)\.(?:\w+\.)?cmake",
    r"CMake Error at \S+/CMake(?:Test\w+Compiler|DetermineCompilerId)\.cmake",
    r"CMake Error: CMAKE_\w+_COMPILER not set, after|CMake Generate step failed",
    r"(?:\w+\.)*(?:CalledProcessError|CompileError|LinkError|DistutilsExecError|ChildFailedError)",
    r"RuntimeError: Error (?:compiling objects|building extension|when running CMake)",
    r"(?i:error): (?:subprocess-exited|metadata-generation|legacy-install|failed-wheel)",
    r"(?i:error): (?:\[[^]]*\] )?[Cc]ommand (?:'.*(?:failed with|returned non)|errored out|\")",
    r"(?:ERROR: |error: )?(?:Failed (?:building|to build|cleaning)|Could not build wheels)",
    r"(?i:error): (?:failed to (?:solve|build)|process \"|executor failed|Job failed)",
    r"ERROR: ERROR: Failed to build|error: The build backend returned",
    r"(?:Error: )?Process completed with exit code [1-9]|The command '.* returned a non-zero code",
    r".{0,200}(?:did not run successfully|finished with status 'error'|\.\.\. error$)",
    r"(?:\w+\.)*\w+(?:Error|Failed): (?:Ninja build failed|Engine (?:core|process) .{0,20}fail"
    r"|.{0,30}Internal Triton PTX codegen|CalledProcessError|backend='\w+' raised:$"
    r"|`ptxas` failed)",
    r"(?:EngineCore|WorkerProc) (?:failed to start|hit an exception|encountered a fatal)",
    r"error: (?:Cannot build '/nix|builder for|failed to run custom build|could not compile)",
    r"Reason: builder failed",
    r"Call to `.*` failed|The build backend returned",
    r"ptxas fatal +: Ptx assembly aborted|.{0,100}: Waiting for unfinished",
    r"\*\*\* CMake \w+ failed|ERROR conda|Failed to (?:download and )?build ",
)
_WARNING = re.compile(r"-- |.{0,300}?(?:\b(?:[Ww]arning|WARN(?:ING)?)\b|[a-z]Warning: )|W\d{4} ")
_TROUBLE = re.compile(
    r"error|fatal|fail|killed|not\b|n't|\bnon?\b|\bun|invalid|denied|quota|read-only|memory|mismatch"
    r"|but source was|are incompatible| too (?:old|new)|disk space|[\u4e00-\u9fff]"
)
_DEMAND = re.compile(
    r"(?i)missing|incompatible|outdated|different|ambiguous|none of|no such|out of|signal 9"
    r"|truncated|multiple definition|redefinition|conflicting|_STATUS_|too long"
    r"|too (?:many|few|low)|(?:more|greater|less) than|only (?:support|avail)|is required|must be"
    r"|(?:requires|needs) (?:at least|the|target|.*(?:>=|\d\+|or (?:higher|newer|later|above)))"
)
_ERROR = _any(
    r"(?:\S{1,300} ?: +)?(?i:(?:fatal |internal compiler |command.line )?error|fatal)"
    r"(?: \w*\d+)? *:",
    r"\S{1,100} (?:error|fatal) +: |(?:nvcc|ptxas|nvlink) (?:error|fatal):|#error ",
    r"ptxas \S+, line \d+; (?:error|fatal) *:",
    r"\[(?:ERR(?:OR|!)?|FATAL)\]|ERROR |E: |\S*make\S*: \*\*\* No rule",
    r".{0,600}(?:: (?:more )?undefined references? to|: multiple definition of)",
    r".{0,600}: relocation \S+ against",
    r".{0,300}(?:: command not found$|: ERROR: )|(?:/bin/)?sh: \d+: \S+ not found$",
    r".{0,100}(?:\b|::)(?:ERROR|FATAL|CRITICAL)(?:[:!]| -) |[EF]\d{4} \d\d:",
    r"[EF] \S+:\d+\] |E[A-Z]?\d{4,5}: ",
    _CRASH.pattern,
    r"LLVM ERROR: |\S{1,40}: Error (?:#\d|\[)|thread '.{1,70} panicked at ",
    r"Error [a-z]+ing |.{0,300}\SERROR: ",
    r"what\(\): |(?:[a-z_]\w*\.)+[A-Z][a-z]+[A-Z]\w+: ",
    r"(?:CUDA|Cuda|HIP|cuda|hip) ?(?:[Ee]rror|failure)\b",
)
_MARKS = (_ERROR, _EXCEPTION, _LOCATED, _CMAKE)
_GLUED_ERROR = re.compile(r"(?:nvcc|ptxas) fatal +: ")


class Diagnostic:
    """What surrounds the line is parsed only when something asks for it."""

    def __init__(self, window: Window, start: int, end: int, *, raised: bool = False) -> None:
        self._window, self._start, self._end = window, start, end
        self._raised = raised or UV_REASON in window.text[start:end]
        self.job, text, self._mild, self._grave = read_line(window.text[start:end])
        self.line = text.strip()
        self._indent = _indent(text)
        self._head = self.line[:MAX_MESSAGE]
        self._located = _LOCATED.match(self.line)

    @cached_property
    def severity(self) -> Severity:
        head = self._head
        if _GUTTER.match(head):
            return Severity.NONE
        if self._located:
            if self._located["level"].lower() not in ("error", "错误"):
                return Severity.NONE
            return Severity.ECHO if _ECHO.match(head) else Severity.ERROR
        if _RAISE.match(head) and self._ends_traceback and not self._mild:
            return Severity.ERROR
        if _HARMLESS.match(head) or _REQUIRED.match(head):
            return Severity.NONE
        if _ECHO.match(head):
            return Severity.ECHO
        if self._mild:
            return Severity.WARNING
        if cmake := _CMAKE.match(head):
            return Severity.ERROR if cmake["level"] == "Error" else Severity.WARNING
        if self._raised or _EXCEPTION.match(head):
            return Severity.ERROR
        if self._after and _CARET.match(self._after[0].strip()):
            return Severity.NONE  # Quoted source.
        if self._logged_as_error or _ERROR.match(head) or _GLUED_ERROR.search(head):
            return Severity.ERROR
        troubled = _TROUBLE.search(head.lower()) or (_DEMAND.search(head) and self._closes)
        if _WARNING.match(head) or not troubled or self._in_cmake_warning:
            return Severity.WARNING
        return Severity.PLAIN

    @property
    def exception(self) -> "Diagnostic | None":
        """If this line starts a traceback, the exception that ends it without an alarming name."""
        if not self.line.startswith("Traceback (most recent"):
            return None
        for start, end in self._window.lines_after(self._end):
            job, text, *_ = read_line(self._window.text[start:end])
            if job == self.job and text and _indent(text) <= self._indent:
                quiet = _QUIET_EXCEPTION.match(text.strip()) and not _EXCEPTION.match(text.strip())
                return Diagnostic(self._window, start, end, raised=True) if quiet else None
        return None

    @property
    def marked(self) -> bool:
        """Whether it calls itself an error or a warning."""
        warning = self._mild or _WARNING.match(self._head) or _CMAKE.match(self._head)
        return bool(warning) or self.severity in (Severity.ERROR, Severity.ECHO)

    @property
    def complains(self) -> bool:
        """Whether its words say that something failed, whatever its severity."""
        return bool(_FAILURE.search(self._head))

    @cached_property
    def fatal(self) -> bool:
        """Whether it is marked as an error, or is a complaint with which the run stops."""
        if self.severity is not Severity.PLAIN:
            return self.severity is Severity.ERROR
        return self._closes and not _CARRIES_ON.search(self.message)

    @property
    def ends_log(self) -> bool:
        return self._window.last and not any(self._after)

    @property
    def says_little(self) -> bool:
        """Whether it tells that something failed, and the lines before it tell what."""
        bare = " " not in self.line or (_CRASH.match(self._head) and not self.body)
        return self.severity is Severity.ECHO or bool(bare)

    @property
    def lead_up(self) -> list[str]:
        """The two lines before this one."""
        lines = (line.strip()[:MAX_MESSAGE] for line in self._before if line.strip())
        return list(itertools.islice(lines, 2))[::-1]

    @property
    def place(self) -> Place | None:
        """Where a compiler says that the error is."""
        return _place(self._located) if self._located else None

    @property
    def from_compiler(self) -> bool:
        return bool(self._located or _COMPILER_SAYS.match(self._head))

    @cached_property
    def body(self) -> list[str]:
        """The lines on which the message itself goes on."""
        if self._located and "#error" not in self._head:  # clang wraps with an indent of six.
            if self._head.endswith("error:"):
                return [line.strip() for line in self._after[:1]]
            indents = (self._indent, self._indent + 6)
            wrapped = [line.strip() for line in self._after[:1] if _indent(line) in indents]
            return [text for text in wrapped if _joins(self._head, text) and not _begins_anew(text)]
        if self.severity is Severity.ECHO:
            return []
        if self._head.startswith("terminate called"):
            return [line.strip() for line in self._after[:1] if "what():" in line]
        if _CMAKE.match(self._head):
            return _cmake_body(self._after, self._indent)
        return _wrapped_lines(self._head, self._after[:4], self.severity is Severity.ERROR)

    @cached_property
    def message(self) -> str:
        """On one line, less the compiler's location, and with every kind of quote made '."""
        start = self._located.start("level") if self._located else 0
        text = " ".join([self.line[start:], *self.body])[:MAX_MESSAGE]
        return " ".join(text.translate(_QUOTES).replace("\\'", "'").split())

    @cached_property
    def details(self) -> list[str]:
        """The quoted source and the notes under a compiler's error."""
        details = []
        for line, following in itertools.pairwise([*self._after, ""] if self._located else []):
            text = line.strip()[:MAX_MESSAGE]
            if located := _LOCATED.match(text):
                if located["level"] not in ("note", "附注"):
                    break
            elif _PROGRESS.match(text):
                continue
            elif _ECHO.match(text):
                break
            elif not (_indent(line) > self._indent or _is_quote(text, following)):
                if text and not _INCLUDED.match(text):
                    break
                continue
            details.append(line[min(self._indent, _indent(line)) :][:MAX_MESSAGE])
        return details

    @property
    def quote(self) -> list[str]:
        """The source line that the compiler shows, and the marks under it."""
        lines = itertools.takewhile(lambda line: not _AFTER_QUOTE.match(line.strip()), self.details)
        return [line for line in lines if line.strip()][:3]

    @cached_property
    def notes(self) -> list[tuple[Place, str, str]]:
        """Each note's place and text, and the line after it, which is usually its source."""
        lines = [line.strip() for line in self.details]
        return [
            (_place(located), line[located.start("level") :], following)
            for line, following in itertools.pairwise([*lines, ""])
            if (located := _LOCATED.match(line))
        ]

    @cached_property
    def includes(self) -> list[Place]:
        """The include chain, from the source file inwards. Compilers omit a repeated one."""
        chain = [_place(match) for line in self._preamble if (match := _INCLUDED.match(line))]
        # gcc lists it from the inside out and clang the other way; the preamble is reversed.
        inside_out = any(line.startswith("from ") for line in self._preamble)
        return chain if inside_out else chain[::-1]

    @cached_property
    def instantiations(self) -> dict[Place, str]:
        """The places that asked for the error's template, innermost first, each with its line."""
        matches = [
            *(_REQUIRED.match(line) for line in reversed(self._preamble)),
            *(_AT_LINE.search(line.strip()) for line in self.details),
        ]
        noted = {at: f"{at}: {text}" for at, text, _ in self.notes if _INSTANTIATED.match(text)}
        return noted | {_place(match): match.string for match in matches if match}

    @property
    def unit(self) -> str:
        """The source file that was being compiled, if this diagnostic tells."""
        places = [*self.includes[:1], self.place, *self.instantiations]
        return next((each.file for each in places if each and _SOURCE_FILE.search(each.file)), "")

    @cached_property
    def nearby(self) -> str:
        """The same job's lines on either side, and this one."""
        lines = [*reversed(self._before), self.line, *self._after]
        return "\n".join(line.strip() for line in lines)

    @cached_property
    def _closes(self) -> bool:
        """Whether a failed step, a crash or the log's end comes before any success or error."""
        rest = [line.strip()[:MAX_MESSAGE] for line in self._after if line.strip()]
        for line in rest[: _CLOSING_LINES + 1]:
            if _ECHO.match(line) or _CRASH.match(line):
                return True
            if _FINISHED.search(line) or any(each.match(line) for each in _MARKS):
                return False
        return self._window.last and len(rest) <= _CLOSING_LINES

    @property
    def _logged_as_error(self) -> bool:
        """A logger may repeat its prefix on each line of a traceback or of a tool's output."""
        head = self._head
        relayed = self._indent or not head or head.startswith("Traceback") or _WARNING.match(head)
        return self._grave and not relayed

    @property
    def _ends_traceback(self) -> bool:
        """Whether the log was cut off after this line of a frame, before the exception."""
        cut = self._window.last and not "".join(self._after).strip(" .^~`")
        return cut and "".join(self._before[:1]).lstrip().startswith("File ")

    @property
    def _in_cmake_warning(self) -> bool:
        earlier = of_job(self.job, self._around[0][:-41:-1] if self._indent else [])
        outer = (line for line in earlier if line.strip() and _indent(line) < self._indent)
        cmake = _CMAKE.match(next(outer, "").strip())
        return cmake is not None and cmake["level"] != "Error"

    @cached_property
    def _preamble(self) -> list[str]:
        """The lines that lead up to a compiler's error, nearest first."""
        preamble = []
        for line in of_job(self.job, self._around[0][:-61:-1] if self._located else []):
            text = line.strip()[:MAX_MESSAGE]
            if _INCLUDED.match(text) or _REQUIRED.match(text) or ": In " in text:
                preamble.append(text)
            elif not (_PROGRESS.match(text) or (_GUTTER.match(text) and not preamble)):
                break
        return preamble

    @cached_property
    def _around(self) -> tuple[list[bytes], list[bytes]]:
        return self._window.around(self._start, self._end)

    @cached_property
    def _before(self) -> list[str]:
        return list(of_job(self.job, self._around[0][:-81:-1]))

    @cached_property
    def _after(self) -> list[str]:
        return list(itertools.islice(of_job(self.job, self._around[1][:120]), 24))


def _place(match: re.Match[str]) -> Place:
    return Place(match["file"], int(match["line"] or match["row"]))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_quote(text: str, following: str) -> bool:
    return bool(_GUTTER.match(text) or _CARET.match(text) or _CARET.match(following.strip()))


def _cmake_body(lines: list[str], indent: int) -> list[str]:
    """CMake indents a message's paragraphs, but a pasted log has often lost the indent."""
    body: list[str] = []
    indented = None
    for previous, line in itertools.pairwise(["-", *lines]):
        if not (text := line.strip()):
            if not previous.strip():
                break
            continue
        if indented is None:
            indented = _indent(line) > indent
        if _CMAKE_END.match(text) or _ECHO.match(text) or _LOCATED.match(text[:MAX_MESSAGE]):
            break
        if indented and _indent(line) <= indent:
            break
        body.append(text)
    return body


def _wrapped_lines(first: str, lines: list[str], is_error: bool) -> list[str]:
    """The rest of a message that a terminal, a logger or its author broke into lines."""
    body: list[str] = []
    for text in (line.strip()[:MAX_MESSAGE] for line in lines):
        last = body[-1] if body else first
        opened = last.endswith((":", "Error"))
        if opened and not text:
            continue
        unfinished = len(last) > 60 and not last.endswith((".", "'", ")"))
        goes_on = (_WORDS if is_error or body else _PROSE).match(text)
        broken = len(last) + len(text.partition(" ")[0]) > 70 and _joins(last, text)
        continues = (opened or broken or (unfinished and goes_on)) and not _begins_anew(text)
        if not (continues or (_BARE_EXCEPTION.match(last) and not _CMAKE_END.match(text))):
            break
        body.append(text)
    return body


def _joins(line: str, following: str) -> bool:
    """Whether the break between them is in the middle of a sentence."""
    cut = _CUT_SHORT.search(line[-20:]) or _PREDICATE.match(following)
    return bool(following and cut) and not _INCLUDED.match(following)


def _begins_anew(text: str) -> bool:
    starts = (*_MARKS, _ECHO, _HARMLESS, _CMAKE_END, _TOOL_SAYS)
    return any(pattern.match(text) for pattern in starts)
