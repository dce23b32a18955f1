"""Settings as people type them."""

import json
import re

import pytest

import opforge
from opforge.runtime.policy import Policy
from opforge.runtime.settings import environment_policy, size_plan_cache
from support import REPOSITORY, cli, python
from support.docs import blocks


def read(monkeypatch, **settings):
    for name, value in settings.items():
        monkeypatch.setenv(f"OPFORGE_{name}", value)
    return environment_policy.__wrapped__()


def test_case_spaces_quotes_and_line_ends_do_not_matter(monkeypatch):
    policy = read(
        monkeypatch,
        PREFER=" Portable\r",
        PER_OP='"RMS_norm = Vendor.CUDA | reference ;\n rope_matrix=portable;"',
        ALLOW="cuda, CPU,",
        DENY="\tPortable.Triton",
        STRICT=" Yes ",
    )

    assert policy == Policy(
        prefer=("portable",),
        per_op=(("rms_norm", ("vendor.cuda", "reference")), ("rope_matrix", ("portable",))),
        allow=("cpu", "cuda"),
        deny=("portable.triton",),
        strict=True,
    )


@pytest.mark.parametrize(
    ("text", "strict"), [("1", True), ("0", False), ("", False), ("OFF", False)]
)
def test_strict_means_strict(monkeypatch, text, strict):
    assert read(monkeypatch, STRICT=text).strict is strict


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("PREFER", "vendr", "did you mean 'vendor'"),
        ("PREFER", "cuda", "did you mean 'vendor.cuda'"),
        ("PREFER", "triton", "did you mean 'portable.triton'"),
        ("DENY", "cdua", "did you mean 'cuda'"),
        ("ALLOW", "vendor.cdua", "did you mean 'vendor.cuda'"),
        ("PER_OP", "rms_norm=refrence", "did you mean 'reference'"),
        ("PER_OP", "rms_norm", "malformed entry for 'rms_norm'"),
        ("PER_OP", "rms_norm=vendor,rope_matrix=vendor", "malformed entry"),
        ("PER_OP", "rms_norm=vendor;rms_norm=reference", "twice"),
        ("STRICT", "maybe", "neither on nor off"),
    ],
)
def test_a_typo_is_reported_with_its_setting(monkeypatch, name, text, message):
    with pytest.raises(opforge.Error, match=f"(?s)OPFORGE_{name}.*{message}"):
        read(monkeypatch, **{name: text})
    with pytest.raises(opforge.Error, match=message), opforge.policy(**{name.lower(): text}):
        pass


@pytest.mark.parametrize("text", ["-1", "lots", "1e3", "9" * 30])
def test_a_bad_cache_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("OPFORGE_PLAN_CACHE_SIZE", text)
    with pytest.raises(opforge.Error, match="OPFORGE_PLAN_CACHE_SIZE"):
        size_plan_cache.__wrapped__()


def test_a_misspelt_operator_raises_in_code_and_warns_in_the_environment(monkeypatch, caplog):
    with pytest.raises(opforge.Error, match="did you mean 'rms_norm'"):
        opforge.policy(per_op={"rmsnorm": ["vendor"]}).__enter__()

    read(monkeypatch, PER_OP="rmsnorm=vendor")

    (warning,) = caplog.messages
    assert "'rmsnorm'" in warning and "did you mean 'rms_norm'" in warning


def test_the_environment_reaches_a_package_that_loads_later(scaffold):
    program = """
        import sys, torch, opforge
        x = torch.ones(2)
        with opforge.trace() as calls:
            opforge.ops.rms_norm(x, x)
            ops = opforge.load(sys.argv[1])
            ops.scale_add(x, x)
            with opforge.policy(per_op={"scale_add": "vendor"}):
                ops.scale_add(x, x)
        print(*[call.impl for call in calls], opforge.cache_info())
    """
    env = {"OPFORGE_PREFER": "reference", "OPFORGE_PER_OP": "myops::scale_add=reference"}

    assert python(program, scaffold, env=env | {"OPFORGE_PLAN_CACHE_SIZE": "0"}).stdout == (
        "reference.torch reference.torch vendor.cpu "
        "CacheInfo(hits=0, misses=3, size=0, capacity=0)\n"
    )


def test_verify_fails_on_a_misspelt_operator_and_on_an_unmet_expectation(scaffold):
    def verify(**env):
        expect = "--expect= Scale_Add = Vendor.CPU"
        return cli("verify", scaffold, "--device=cpu", "--json", expect, env=env, check=False)

    misspelt = verify(OPFORGE_PER_OP="scaleadd=vendor")
    assert misspelt.returncode == 1 and "did you mean 'scale_add'" in misspelt.stderr

    assert verify().returncode == 0

    unmet = verify(OPFORGE_DENY="cpu")
    (failure,) = [each for each in json.loads(unmet.stdout)["results"] if not each["ok"]]
    assert unmet.returncode == 1 and "but reference.torch ran" in failure["detail"]


def test_the_manuals_examples_run():
    for example in blocks("docs/policy.md", "python"):
        exec(example, {})


def test_the_manual_lists_every_setting():
    sources = "".join(
        path.read_text() for path in (REPOSITORY / "src/opforge/runtime").glob("*.py")
    )
    manual = "".join(path.read_text() for path in (REPOSITORY / "docs").glob("*.md"))

    settings = set(re.findall(r'\("(OPFORGE_\w+)"', sources))

    assert len(settings) >= 7 and {name for name in settings if name not in manual} == set()
