import bz2
import gzip
import io
import itertools
import json
import lzma
import re
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opforge.errors import Error
from opforge.explain import explain, source
from support import cli, run
from support.docs import blocks
from support.explain import counts, explained, kinds, mixed_source_log, reports, shown

LOGS = [mixed_source_log(), *(report.log for report in reports("one-of-each-kind.txt"))]
LINKER = b"/usr/bin/ld: cannot find -lcudart\n"


def prefixed(prefix):
    return lambda log: "".join(prefix + line for line in log.splitlines(True)).encode()


SAVED_AS = {
    "colour": lambda log: re.sub(
        r"(?i)(error|note)", "\x1b[01;31m\x1b[K\\1\x1b[m\x1b[K", log
    ).encode(),
    "pasted colour": lambda log: re.sub(r"(error: )", r"^[[31m\1^[[0m", log).encode(),
    "GitHub": prefixed("2026-01-02T03:04:05.1234567Z "),
    "gh run view": prefixed("build (3.11)\tInstall it\t2026-01-02T03:04:05.1234567Z "),
    "GitLab": prefixed("2026-01-02T03:04:05.123456Z 01O "),
    "Jenkins": prefixed("[2026-01-02T03:04:05.123Z] "),
    "clock": prefixed("03:04:05  "),
    "Docker in CI": prefixed("2026-01-02T03:04:05.1234567Z #12 431.2 "),
    "Compose": prefixed("worker-1  | "),
    "pip": prefixed("      "),
    "pip log": prefixed("2026-01-02T03:04:05,123   "),
    "torchrun": prefixed("[rank3]: "),
    "MSBuild": prefixed("2>"),
    "quoted": prefixed("> "),
    "CRLF": lambda log: log.replace("\n", "\r\n").encode(),
    "CR": lambda log: log.replace("\n", "\r").encode(),
    "BOM": lambda log: log.encode("utf-8-sig"),
    "UTF-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE, no mark": lambda log: log.encode("utf-16-be"),
    "UTF-32": lambda log: log.encode("utf-32"),
    "emptied while written": lambda log: bytes(4099) + log.encode(),
    "invalid bytes": lambda log: b"\x80\xfe\xc3 caf\xe9\n" + log.encode() + b"\xf0\x9f",
    "gzip": lambda log: gzip.compress(log.encode()),
    "gzip of UTF-16": lambda log: gzip.compress(log.encode("utf-16")),
    "bzip2": lambda log: bz2.compress(log.encode(), 1),
    "xz": lambda log: lzma.compress(log.encode(), preset=0),
    "no final newline": lambda log: log.rstrip().encode(),
}


def essence(log):
    causes = explained(log).causes
    return [(each.kind, each.count, each.summary, each.fix, each.evidence) for each in causes]


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_a_log_reads_the_same_however_it_was_saved(save):
    for log in LOGS:
        assert essence(save(log)) == essence(log.encode())


def test_a_log_reads_the_same_wherever_its_blocks_end(monkeypatch):
    filler = b"compiling\r\n" * 1300
    log = SAVED_AS["CRLF"](mixed_source_log())
    for cut in range(0, len(log), 397):
        monkeypatch.setattr(source, "BLOCK_BYTES", len(filler) + cut)
        assert essence(filler + log + filler * 2) == essence(log)


def test_interleaved_jobs_are_told_apart():
    ascend = [f"#7 1.5 {line}" for line in mixed_source_log().splitlines()]
    other = itertools.cycle(["#9 2.5 x.cc:1:1: warning: unused", "#9 2.6 [1/9] g++ -c y.cc"])
    log = "\n".join(itertools.chain.from_iterable(zip(ascend, other, strict=False)))
    assert essence(log) == essence(mixed_source_log())


def test_jobs_without_prefixes_do_not_part_an_error_from_its_notes():
    log = mixed_source_log().replace("\n^\n", "\n^\n[ 60%] Building CXX object other.cpp.o\n")
    assert counts(log) == counts(mixed_source_log())


def test_a_cut_off_start_loses_only_what_was_cut():
    log = mixed_source_log()
    rest = log[log.index("planner.h:50") :]
    assert counts(rest) == [("vendor-sdk-mismatch", 2), ("half-operator-ambiguity", 4)]
    assert counts(rest.encode("utf-16-le")[1:]) == counts(rest)


def test_a_cut_off_gzip_is_read_as_far_as_it_goes():
    whole = gzip.compress(LINKER + b"".join(b"step %d\n" % n for n in range(5000)))
    explanation = explained(whole[: len(whole) // 2])
    assert [cause.kind for cause in explanation.causes] == ["missing-link-library"]
    assert "damaged" in explanation.caveats[0]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"PK\x03\x04rest", "unzip -p"),
        (b"\x7fELF\x02", "abi check"),
        (b"\x1f\x8bjunk", "decompress"),
    ],
)
def test_what_is_not_a_log_is_refused_with_the_next_step(data, words):
    with pytest.raises(Error, match=words):
        explained(data)


def test_nothing_from_a_log_reaches_the_terminal_as_a_control_or_markup(tmp_path):
    line = "a.cc:1:1: error: [bold]x[/red] \x1b]0;title\x07\x1b[2J\x1bc\x9b2J\x08\u202e {fix} end"
    (tmp_path / "log").write_text(line)
    text = cli("explain", tmp_path / "log").stdout
    assert "[bold]x[/red]" in text
    assert "{fix} end" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "unit",
    ["a", " ", "error ", "/a:1", "(1)", "'", "[", "\x1b[", "#1 ", "undefined symbol: _Z", "-I"],
)
def test_one_enormous_line_hides_nothing_and_is_not_kept(unit):
    log = b"error: " + unit.encode() * (1_200_000 // len(unit)) + b"\n" + LINKER
    causes = explained(log).causes
    assert "missing-link-library" in [cause.kind for cause in causes]
    assert all(len(line) <= 8000 for cause in causes for line in cause.evidence)


def test_an_error_at_the_end_of_an_enormous_line_is_found():
    line = b"g++ " + b"-I/x " * 300_000 + b"a.cc:1:1: fatal error: x.h: No such file or directory"
    assert kinds(line) == ["missing-header"]


def test_repeated_errors_are_all_counted():
    log = b"".join(
        b"k.cu:%d:9: fatal error: a.h: No such file or directory\n" % n for n in range(30000)
    )
    assert counts(log) == [("missing-header", 30000)]


def test_a_flood_of_distinct_errors_is_bounded_and_says_so():
    names = map("".join, itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=4))
    lines = (f"{name}.cu:7:9: error: expected a ';'\n" for name in itertools.islice(names, 60000))
    explanation = explained("".join(lines).encode() + LINKER)
    assert len(explanation.causes) <= 21
    skipped = int(explanation.caveats[0].split()[0])
    assert explanation.errors + skipped == 60001
    assert "missing-link-library" in [cause.kind for cause in explanation.causes]


@pytest.mark.parametrize(
    "noise",
    [
        "c++ -I/x -Wno-error=unused -Wno-missing-braces -c {}.cc -o error.o",
        "-- Looking for {} - not found",
        "{}.h:1:1: warning: this is not used",
        "test_{} failed to reach the mirror, retrying",
    ],
)
def test_an_error_in_the_middle_of_much_noise_is_found(noise):
    names = map("".join, itertools.product("abcdefghijklmnopq", repeat=3))
    half = "".join(noise.format(name) + "\n" for name in names).encode()
    assert counts(half + LINKER + half) == [("missing-link-library", 1)]


def test_memory_does_not_grow_with_the_log():
    member = gzip.compress(b"[1/9] g++ -O3 -c a.cc -o a.o\n" * 100_000)
    log = io.BytesIO(member * 10 + gzip.compress(LINKER))
    tracemalloc.start()
    causes = explain(log).causes
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [cause.kind for cause in causes] == ["missing-link-library"]
    assert peak < 12e6  # The log has 29 MB.


LINES = [line.encode() for report in reports("*.txt") for line in report.log.splitlines()]
PIECES = st.one_of(st.sampled_from(LINES), st.binary(max_size=8), st.just(b"\n"))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(PIECES, max_size=25))
def test_any_jumble_of_lines_is_explained_printably(pieces):
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", shown(b"log\n" + b"".join(pieces)))


def test_json_from_standard_input():
    document = json.loads(cli("explain", "-", "--json", input=mixed_source_log()).stdout)
    assert document["errors"] == 7
    assert set(document["causes"][0]) == {"kind", "summary", "fix", "count", "evidence", "own_code"}


def test_a_missing_log_is_a_short_error(tmp_path):
    done = cli("explain", tmp_path / "absent.log", check=False)
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: cannot read {tmp_path}/absent.log: No such file")


def test_the_manuals_example_prints_what_the_manual_shows(tmp_path):
    script = 'opforge() { "$PYTHON" -m opforge "$@"; }\n' + blocks("docs/explain.md", "sh")[0]
    done = run("bash", "-c", script, cwd=tmp_path, env={"PYTHON": sys.executable, "LC_ALL": "C"})
    assert done.stdout == blocks("docs/explain.md", "text")[0]
