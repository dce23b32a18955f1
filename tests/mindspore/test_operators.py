"""Operators under real MindSpore, in an environment that has no torch."""

import pickle

import pytest

import opforge
from opforge.build.project import build_project
from opforge.project.model import open_library
from support import cli, docs, python
from support.mindspore import checks, script

CALLS = ("check_calls.py", "check_precision.py", "check_choice.py")


def test_without_mindspore_the_error_says_what_to_install():
    done = python("import opforge.mindspore; opforge.mindspore.load()", check=False)
    assert "MindSpore is not installed" in done.stderr and "numpy<2" in done.stderr


@pytest.mark.slow
def test_calls(tmp_path):
    checks(*CALLS, cwd=tmp_path)


@pytest.mark.slow
def test_calls_under_the_oldest_mindspore(tmp_path):
    chosen = "rms_norm or open_sizes or overwritten or missing_rule or several_outputs or mixed"
    checks(*CALLS, "-k", chosen, cwd=tmp_path, version="2.9.0")


@pytest.mark.slow
def test_the_very_library_that_pytorch_calls_runs_under_mindspore(tmp_path):
    import torch

    x, weight = torch.randn(33, 127), torch.randn(127)
    with opforge.trace() as calls:
        expected = opforge.ops.rms_norm(x, weight)
    assert calls[0].impl == "vendor.cpu"
    (target,) = build_project(open_library(), ["cpu"], operators=["rms_norm"])
    before = target.path.read_bytes()

    (tmp_path / "data").write_bytes(pickle.dumps([x.tolist(), weight.tolist()]))
    code = """
        import importlib.util, pathlib, pickle, sys
        import mindspore as ms
        import opforge.mindspore

        data = pathlib.Path("data")
        x, weight = (ms.Tensor(each, ms.float32) for each in pickle.loads(data.read_bytes()))
        data.write_bytes(pickle.dumps(opforge.mindspore.load().rms_norm(x, weight).tolist()))
        assert importlib.util.find_spec("torch") is None
        assert sys.argv[1] in pathlib.Path("/proc/self/maps").read_text()
    """
    done = script(tmp_path, code, target.path.resolve())
    assert "building" not in done.stderr and target.path.read_bytes() == before
    assert torch.equal(torch.tensor(pickle.loads((tmp_path / "data").read_bytes())), expected)


@pytest.mark.slow
def test_every_cpu_kernel_of_the_library_matches_its_reference(tmp_path):
    from support.recorded import record_library

    cases = record_library(tmp_path / "cases")
    checks("check_library.py", cwd=tmp_path, env={"RECORDED_CASES": cases})


@pytest.mark.slow
def test_the_manuals_examples_run(tmp_path):
    cli("new", tmp_path / "myops")
    examples = docs.blocks("docs/mindspore.md", "python")
    done = script(tmp_path, "\n".join(examples))
    assert done.stdout.splitlines() == ["(4, 64)", "(64,)", "[3. 3. 3.]", "Float32"]
