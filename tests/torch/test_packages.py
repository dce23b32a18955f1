"""A project as a Python package: imported, reloaded, copied and cached."""

import copy
import pickle
import shutil
import sys

import pytest
import torch

import opforge
from opforge import ops
from support import cli, edit, python, write
from support.building import KERNEL, configure, scaled, use_factor

FOLDER = "src/myops/scale_add"


def test_an_imported_package_shares_its_projects_settings_and_survives_imports(scaffold):
    use_factor(scaffold, "")
    configure(scaffold, flags=["-DFACTOR=7"])
    write(scaffold, {"src/myops/inner/__init__.py": "import opforge\nopforge.export(__name__)"})
    shutil.move(scaffold / FOLDER, scaffold / "src/myops/inner")
    program = """
        import sys
        from myops import inner
        from opforge import platforms
        assert platforms.get("cuda").torch_device == "cuda"  # The front end answers this.
        assert "torch" not in sys.modules
        import torch
        x = torch.ones(1)
        print(torch.ops.myops.scale_add(x, x).item())
        from myops.inner.scale_add.reference import scale_add
        print(inner.scale_add(x, x).item(), scale_add(x, x, 1.0).item())
    """
    assert python(program, env={"PYTHONPATH": scaffold / "src"}).stdout == "8.0\n8.0 2.0\n"


def test_an_operator_can_be_what_imports_torch():
    program = """
        import sys
        from opforge.ops import rms_norm
        print(rms_norm(*[sys.modules["torch"].ones(1)] * 2, eps=0).item())
    """
    assert python(program).stdout == "1.0\n"


def test_a_helper_module_is_read_afresh_and_leaves_no_bytecode(scaffold, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    edit(scaffold / FOLDER / "op.py", "from opforge", "from ..values import ALPHA\nfrom opforge")
    edit(scaffold / FOLDER / "op.py", "= 1.0", "= ALPHA")

    for alpha in (2.0, 3.0):
        write(scaffold, {"src/myops/values.py": f"ALPHA = {alpha}"})
        assert scaled(scaffold) == alpha
    assert list(scaffold.rglob("__pycache__")) == []


def test_a_vendors_file_needs_its_package_only_on_its_own_platform(scaffold):
    for name, platform in ("npu", '("ascend",)'), ("blas", '"cpu"'):
        source = f"import absent_{name}\nPLATFORMS = {platform}"
        write(scaffold, {f"{FOLDER}/vendor_{name}.py": source})
    mine, x = opforge.load(scaffold), torch.ones(1)

    with opforge.policy(prefer="vendor.blas"):
        choice = opforge.which(mine.scale_add, x, x)

    assert choice.impl == "vendor.cpu"
    assert choice.rejected["vendor.blas"] == "absent_blas is not installed"
    assert "runs on ascend" in choice.rejected["vendor.npu"]
    assert "absent_npu is not installed" in cli("list", scaffold).stdout


def test_a_kernel_may_end_in_cpp(scaffold):
    (scaffold / KERNEL).rename(scaffold / FOLDER / "cpu.cpp")

    assert scaled(scaffold) == 1


def test_a_launch_that_returns_nothing_does_not_compile(scaffold):
    edit(scaffold / KERNEL, "return ok;", "")

    with pytest.raises(opforge.Error, match="return-type"):
        scaled(scaffold)


@pytest.mark.parametrize("name", ["rms_norm", "matmul_all_reduce"])
def test_an_operator_can_be_copied_and_pickled(name):
    function = getattr(ops, name)

    assert copy.deepcopy(function) is pickle.loads(pickle.dumps(function)) is function


@pytest.mark.slow
def test_inductors_disk_cache_does_not_outlive_a_backward_rule(scaffold, tmp_path):
    program = """
        import sys, torch, opforge
        mine, x = opforge.load(sys.argv[1]), torch.ones(1, requires_grad=True)
        torch.compile(lambda t: mine.scale_add(t, t.detach(), 2.0))(x).backward()
        print(x.grad.item(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    """
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"}
    before = [python(program, scaffold, env=env).stdout for _ in range(2)]
    edit(scaffold / FOLDER / "op.py", "grad * alpha", "grad * alpha * 5")

    assert [*before, python(program, scaffold, env=env).stdout] == [
        "2.0 0\n",
        "2.0 1\n",
        "10.0 0\n",
    ]
