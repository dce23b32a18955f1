"""Helpers for the tests of `opforge explain`."""

import io
import re
import textwrap
from typing import NamedTuple

from opforge.explain import explain
from opforge.explain.render import as_lines
from support import REPOSITORY

FIXTURES = REPOSITORY / "tests/explain"


class Report(NamedTuple):
    kind: str
    source: str
    missed: str
    log: str


def reports(pattern):
    entry = r"^=== (\S+) (\S+)( missed)?\n((?:(?!=== ).*\n)*)"
    texts = [path.read_text() for path in sorted((FIXTURES / "reports").glob(pattern))]
    return [Report(*found) for text in texts for found in re.findall(entry, text, re.MULTILINE)]


def explained(log):
    if isinstance(log, str):
        log = textwrap.dedent(log).encode()
    return explain(io.BytesIO(log))


def kinds(log):
    return [cause.kind for cause in explained(log).causes]


def counts(log):
    return [(cause.kind, cause.count) for cause in explained(log).causes]


def shown(log):
    return "\n".join(as_lines(explained(log)))


def mixed_source_log(root="/opt/Ascend/ascend-toolkit", release="8.2.RC1", extra=""):
    """What bisheng prints for one source that includes both CANN's and torch's headers."""
    cann = f"{root}/{release}/compiler/tikcpp/tikcfw/lib/matmul/../../impl/matmul"
    c10 = "/opt/venv/lib/python3.11/site-packages/torch/include/c10/util"
    lines = [
        f"-- BISHENG = {root}/latest/compiler/ccec_compiler/bin/bisheng",
        "CMake Warning at TorchConfig.cmake:22 (message):",
        "static library kineto_LIBRARY-NOTFOUND not found.",
        "[ 50%] Building CXX object CMakeFiles/scale.dir/glue.cpp.o",
    ]
    for number, name in enumerate(["planner.h", "walker.h", "engine.h"]):
        lines += [
            "In file included from /src/scale/glue.cpp:9:",
            "In file included from /src/scale/kernel.h:4:",
            f"In file included from {root}/latest/compiler/tikcpp/tikcfw/lib/matmul_intf.h:7:",
            f"{cann}/{name}:{90 + number}:28: error: class member cannot be redeclared",
            "__aicore__ inline void Prepare(const __gm__ Tiles* tiles)",
            "^",
            f"{cann}/{name}:{50 + number}:28: note: previous definition is here",
            "__aicore__ inline void Prepare(const Tiles* __restrict tiles)",
            "^",
        ]
    lines += [
        "In file included from /src/scale/glue.cpp:2:",
        f"In file included from {c10}/Convert.h:10:",
    ]
    for target in ("c10::Half", "c10::complex<c10::Half>"):
        lines += [
            f"{c10}/Range.h:31:12: error: use of overloaded operator '<' is ambiguous "
            "(with operand types 'double' and 'c10::Half')",
            "return value < limits::lowest();",
            "~~~~~ ^ ~~~~~~~~~~~~~~~~",
            f"{c10}/Convert.h:80:36: note: in instantiation of function template specialization "
            f"'c10::outside<{target}, double>' requested here",
            "if (outside<To, From>(value)) {",
            "^",
            f"{c10}/Range.h:31:12: note: built-in candidate operator<(double, float)",
            f"{c10}/Range.h:52:10: error: no matching function for call to 'outside'",
            "return outside<To, Part>(value.real());",
            "^~~~~~~~~~~~~~~~~",
            f"{c10}/Range.h:29:5: note: candidate template ignored: substitution failure",
            "bool outside(From value) {",
            "^",
        ]
    lines += [
        *extra.splitlines(),
        "7 errors generated.",
        "gmake[2]: *** [CMakeFiles/scale.dir/build.make:76: glue.cpp.o] Error 1",
        "Traceback (most recent call last):",
        'File "/usr/lib/python3.11/subprocess.py", line 369, in check_call',
        "raise CalledProcessError(retcode, cmd)",
        "subprocess.CalledProcessError: Command '['cmake']' returned non-zero exit status 2.",
    ]
    return "\n".join(lines) + "\n"
