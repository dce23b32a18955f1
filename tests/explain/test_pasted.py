"""A report keeps its kind when loggers, terminals and people have been at its log."""

import random
import re
import textwrap

import pytest

from opforge.explain import source
from support.explain import explained, kinds, reports, shown

RIGHT = [each for each in reports("batch-?.txt") if not each.missed and each.kind != "unknown"]
TRACEBACK = """\
Traceback (most recent call last):
  File "setup.py", line 3, in <module>
    raise RuntimeError("Could not find CUDA")
"""


def prefixed(prefix, log):
    """A % in the prefix is a number that changes from line to line."""
    lines = enumerate(log.splitlines(True))
    return "".join(prefix.replace("%", str(number % 10)) + line for number, line in lines)


def of_one_line(change):
    return lambda log: log if "\n" in log.strip() else change(log.strip()) + "\n"


def wrapped(line):
    """An exception of a few lines. After a compiler's error, the rest looks like quoted source."""
    if not re.match(r"\w+Error: .{,240}$", line):
        return line
    return textwrap.fill(line, 80, break_long_words=False, break_on_hyphens=False)


CHANGES = {
    "mark": lambda log: prefixed("[!] ", log),
    "emoji": lambda log: prefixed("\u274c ", log),
    "logging": lambda log: prefixed("2026-01-02 03:04:0%,123 - app.setup - ERROR - ", log),
    "loguru": lambda log: prefixed("2026-01-02 03:04:0%.123 | ERROR    | app:run:12 - ", log),
    "rank": lambda log: prefixed("[2026-01-02 03:04:05 DP1 TP0] ", log),
    "fence": lambda log: f"```text\n{log}```\n",
    "backticks": of_one_line("`{}`".format),
    "bold": of_one_line("**{}**".format),
    "wrapped": of_one_line(wrapped),
    "message on the next line": lambda log: re.sub(r"(?m)^(\w+Error:) ", r"\1\n", log),
    "no exception type": of_one_line(lambda line: re.sub(r"^\w+Error: ", "", line)),
    "warning before": lambda log: f"WARNING: could not find a cache, using none\n{log}",
    "wrapper after": lambda log: re.sub(
        r"^\w+Error: .*\n\Z", r"\g<0>\nRuntimeError: Failed to start the worker\n", log
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_report_keeps_its_kind(change):
    changed = [each for each in RIGHT if change(each.log) != each.log]
    sample = random.Random(0).sample(changed, 30)
    assert [each.source for each in sample if kinds(change(each.log))[:1] != [each.kind]] == []


@pytest.mark.parametrize("prefix", ["(setup) ", "builder-%: ", "@@ job 1% @@ "])
def test_an_unknown_prefix_is_learnt_from_the_log(prefix, monkeypatch):
    log = TRACEBACK + "RuntimeError: Could not find CUDA\n" + "cleaning up\n" * 6
    for size in (source.BLOCK_BYTES, 160):
        monkeypatch.setattr(source, "BLOCK_BYTES", size)
        (cause,) = explained(prefixed(prefix, log)).causes
        assert cause.kind == "toolkit-not-found"
        assert cause.evidence == ["RuntimeError: Could not find CUDA"]


def test_a_raise_is_the_error_only_where_the_traceback_is_cut_off_after_it():
    assert kinds(TRACEBACK) == ["toolkit-not-found"]
    assert kinds(TRACEBACK + "NameError: name 'RuntimeError' is not defined\n") == ["unknown"]
    assert kinds(TRACEBACK.splitlines()[-1]) == []


def test_a_message_that_starts_on_a_later_line_is_shown():
    assert "ERROR: no op table" in shown("ImportError: \n\n[pkg] ERROR: no op table\n")


def test_a_heading_does_not_hide_the_error_under_it():
    assert kinds("Details:\nliba.so: cannot open shared object file") == ["missing-shared-library"]


@pytest.mark.parametrize("level", ["INFO", "WARNING"])
def test_a_loggers_mild_line_is_no_cause(level):
    assert kinds(f"2026-01-02 03:04:05.123 | {level:8} | app:run:12 - Could not find nvcc") == []


@pytest.mark.parametrize(
    ("line", "alone"),
    [
        ("CRITICAL: Could not load any common_ops library!", "framework-abi-mismatch"),
        ("A module that was compiled using NumPy 1.x cannot be run in", "python-abi-mismatch"),
    ],
)
def test_a_wrapper_or_a_caught_failure_gives_way_to_the_real_error(line, alone):
    error = "ImportError: libnuma.so.1: cannot open shared object file"
    assert kinds(line) == [alone]
    assert kinds(f"{line}\n\n{error}") == ["missing-shared-library"]
