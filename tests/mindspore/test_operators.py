"""Operators under real MindSpore, in an environment that has no torch."""

import itertools
import pickle

import pytest

import opforge
from opforge import platforms
from opforge.build.project import build_project
from opforge.project.model import open_library
from support import cli, docs, python
from support.mindspore import checks, script

SAMPLES_EACH = 2


def test_without_mindspore_the_error_says_what_to_install():
    done = python("import opforge.mindspore; opforge.mindspore.load()", check=False)
    assert "MindSpore is not installed" in done.stderr and "numpy<2" in done.stderr


@pytest.mark.slow
def test_calls(tmp_path):
    checks("check_calls.py", cwd=tmp_path)


@pytest.mark.slow
def test_calls_under_the_oldest_mindspore(tmp_path):
    chosen = "rms_norm or open_sizes or overwritten or missing_rule or several_outputs or mixed"
    checks("check_calls.py", "-k", chosen, cwd=tmp_path, version="2.9.0")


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


def record(folder, case, number):
    """One call, with the reference's outputs and the gradients that have rules."""
    import torch

    contract = folder.contract
    values = dict(zip(contract.names, case.args, strict=True))
    tensors = {name: value for name, value in values.items() if torch.is_tensor(value)}
    ruled = {target for rule in contract.rules for target in rule.targets}
    wanted = [contract.names[i] for i in case.differentiable if contract.names[i] in ruled]
    for name in wanted:
        tensors[name].requires_grad_()
    outputs = getattr(folder.module("reference.py"), folder.name)(**values)
    outputs = (outputs if isinstance(outputs, tuple) else (outputs,))[: len(contract.returned)]
    weights = {i: torch.randn_like(out) for i, out in enumerate(outputs) if out.requires_grad}
    loss = sum((outputs[index] * weight).sum() for index, weight in weights.items())
    gradients = torch.autograd.grad(loss, [tensors[name] for name in wanted]) if wanted else ()
    return {
        "name": folder.name,
        "label": f"{folder.name}-{number}",
        "scalars": {name: value for name, value in values.items() if name not in tensors},
        "tensors": tensors,
        "outputs": outputs,
        "weights": weights,
        "gradients": dict(zip(wanted, gradients, strict=True)),
    }


class PortablePickler(pickle.Pickler):
    """Writes tensors in a way that another major version of NumPy can read."""

    def reducer_override(self, value):
        import numpy as np
        import torch

        if not torch.is_tensor(value):
            return NotImplemented
        array = value.detach().contiguous().numpy()
        return np.ndarray, (array.shape, array.dtype.name, bytearray(array.tobytes()))


@pytest.mark.slow
def test_every_cpu_kernel_of_the_library_matches_its_reference(tmp_path):
    import torch

    from opforge.quality.cases import make_cases

    recorded = []
    for folder in open_library().operators.values():
        if folder.source(platforms.get("cpu")) and not folder.contract.lists:
            contract = folder.contract
            dtype = opforge.float32 if opforge.float32 in contract.dtypes else contract.dtypes[0]
            made = make_cases(contract, contract.sample_cases(), dtype, torch.device("cpu"))
            # Some samples fix a dtype, and NumPy, which carries them, has no bfloat16.
            wide = (case for case in made if case.args[contract.leading].element_size() != 2)
            cases = itertools.islice(wide, SAMPLES_EACH)
            recorded += [record(folder, case, number) for number, case in enumerate(cases)]
    assert {"rms_norm", "rope_matrix"} <= {case["name"] for case in recorded}
    with open(tmp_path / "cases", "wb") as file:
        PortablePickler(file).dump(recorded)
    checks("check_library.py", cwd=tmp_path, env={"RECORDED_CASES": tmp_path / "cases"})


@pytest.mark.slow
def test_the_manuals_examples_run(tmp_path):
    cli("new", tmp_path / "myops")
    examples = docs.blocks("docs/mindspore.md", "python")
    done = script(tmp_path, "\n".join(examples))
    assert done.stdout.splitlines() == ["(4, 64)", "(64,)", "[3. 3. 3.]", "Float32"]
