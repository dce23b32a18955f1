import re

import pytest

from opforge.explain import rules
from opforge.explain.rules import load_rules, parse_rules
from opforge.explain.rules.facts import FACTS
from support import REPOSITORY
from support.docs import blocks
from support.explain import explained, kinds, reports, shown

EACH_KIND = reports("one-of-each-kind.txt")


def source(report):
    return report.source.removeprefix("https://github.com/")


@pytest.mark.parametrize("report", EACH_KIND, ids=source)
def test_each_kind_is_one_cause_with_whole_lines_as_evidence(report):
    (cause,) = explained(report.log).causes
    assert cause.kind == report.kind
    assert cause.evidence
    for line in cause.evidence:
        assert any(logged.endswith(line) for logged in report.log.splitlines())


def test_public_reports_get_their_first_cause_unless_marked_as_missed():
    batches = [*reports("batch-*.txt"), *reports("development*.txt")]
    assert len(batches) > 150
    wrong = [each.source for each in batches if kinds(each.log)[:1] != [each.kind]]
    assert wrong == [each.source for each in batches if each.missed]


def test_every_failed_log_has_one_of_its_lines_shown():
    for report in reports("*.txt"):
        text = shown(report.log)
        quoted = re.findall(r"^   (?:log: +)?(\S.{5,60})", text, re.MULTILINE)
        assert "No errors found" not in text, report.source
        assert any(line in report.log for line in quoted), report.source


@pytest.mark.parametrize(
    ("thread", "words"),
    [
        ("apex/issues/521", "Error checking compiler version for cl"),
        ("pytorch/issues/46527", "Error checking compiler version for cl"),
        ("TensorRT/issues/1522", "Cannot find TensorRT library"),
        ("tensorrt_demos/issues/595", "Bad substitution"),
        ("localGPT/issues/241", "CUDA runtime library was not detected"),
        ("ACE-Step-1.5/issues/361", "incompatible torch version"),
        ("sdnext/issues/4232", "Torch not compiled with CUDA enabled"),
        ("FabricPC/pull/45", "Outdated cuBLAS"),
        ("llama-cpp-python-wheels/issues/3", "cublas64_13.dll => not found"),
    ],
)
def test_a_decisive_line_is_shown_though_nothing_marks_it_as_an_error(thread, words):
    (report,) = (each for each in reports("*.txt") if each.source.endswith(thread))
    assert words in shown(report.log)


def test_advice_has_no_gap_where_the_log_lacks_a_fact():
    for report in reports("*.txt"):
        for cause in explained(report.log).causes:
            if cause.kind != "unknown":
                assert not re.search(r"[«»]|\{\w+\}|  | \(\)| [.,]( |$)", cause.summary + cause.fix)


def test_rules_use_only_facts_that_exist():
    for rule in load_rules():
        patterns = [pattern for each in rule.when.values() for pattern in each]
        known = {*FACTS, *(name for pattern in patterns for name in pattern.groupindex), ""}
        used = {*rule.when, *rule.unless, rule.each, *rule.fix_if}
        used |= set(
            re.findall(r"\{(\w+)", " ".join([rule.summary, rule.fix, *rule.fix_if.values()]))
        )
        assert used <= known, rule.summary


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("build-isolation", ["--no-build-isolation flash_attn"]),
        ("cmake-version-mismatch", ["3.18.2", "3.24"]),
        ("cuda-version-mismatch", ["CUDA 12.1", "CUDA 12.3"]),
        ("cxx-standard-too-low", ["C++14", "-std=c++17"]),
        ("cxx11-abi-mismatch", ["c10::Error::Error(", "cxx11abiFALSE"]),
        ("framework-abi-mismatch", ["c10::detail::maybe_wrap_dim_slow(long, long, bool)"]),
        ("glibc-glibcxx-too-old", ["GLIBC_2.32", "flash_attn_2_cuda"]),
        ("host-compiler-too-new", ["-ccbin g++-12"]),
        ("missing-header", ["python3.9-dev"]),
        ("own-symbol-not-linked", ["comms::fault_tolerance::createAbort(bool)", "librccl.so.1"]),
        ("permission-denied", ["/usr/local/lib/python3.8/dist-packages"]),
        ("unsupported-gpu-arch", ["compute_120", "CUDA 12.8 or later", "12.4"]),
    ],
)
def test_advice_uses_the_logs_own_versions_paths_and_symbols(kind, words):
    (cause,) = explained(next(each.log for each in EACH_KIND if each.kind == kind)).causes
    assert [word for word in words if word not in cause.summary + cause.fix] == []


def test_the_manual_lists_every_kind_and_its_example_rule_works(monkeypatch):
    listed = re.findall(
        r"^\| `([\w]+-[\w-]+)` \|", (REPOSITORY / "docs/explain.md").read_text(), re.M
    )
    assert listed == sorted({rule.kind for rule in load_rules() if rule.kind})
    monkeypatch.setattr(
        rules, "load_rules", lambda: parse_rules(blocks("docs/explain.md", "toml")[0])
    )
    (cause,) = explained("ImportError: libcudart.so.12: cannot open shared object file").causes
    assert cause.summary.endswith("built for CUDA 12.")
    assert cause.fix == "Install a wheel built for the CUDA that torch has."
