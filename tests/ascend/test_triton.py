"""Triton on an NPU: what is offered compiles with Huawei's compiler, and the rest declines."""

import json
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from opforge import float32
from opforge.frameworks.torch.calls import describe_call
from opforge.project.model import open_project
from opforge.runtime.implementations import own_implementations
from support import REPOSITORY, TOOLS, run, write
from support.library import LIBRARY, cases
from support.npu import NPU, offered, offered_triton

OFFERED = [f"{name} {implementation.id}" for name, implementation in offered_triton()]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = os.pathsep.join(map(str, [TOOLS / "triton-ascend", REPOSITORY / "tests"]))
    env = {"PYTHONPATH": path, "TRITON_CACHE_DIR": tmp_path_factory.mktemp("triton")}
    done = run(sys.executable, "-m", "support.bishengir", env=env)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("kernel", OFFERED)
def test_it_fits_a_910b_at_the_sizes_of_real_models(kernel, compiled):
    findings = compiled["findings"][kernel]

    assert findings, "give this operator's calls in support/bishengir.py"
    assert {call: said for call, said in findings.items() if said != "compiled"} == {}


@pytest.mark.slow
def test_a_row_that_is_declined_would_not_have_fitted(compiled):
    declined, forced = compiled["beyond"]

    assert declined == "declined: holds rows of at most 8192"
    assert "ub overflow" in forced


def test_only_kernels_made_for_an_npu_are_offered_one():
    assert OFFERED and all(kernel.endswith(" vendor.ascend_triton") for kernel in OFFERED)
    for name in LIBRARY.operators:
        assert offered(name)[-1].id == "reference.torch"


def test_a_projects_own_triton_kernel_is_offered_any_accelerator(scaffold):
    write(scaffold, {"src/myops/scale_add/portable.py": "import triton"})
    implementations = own_implementations(open_project(scaffold).operator("scale_add"))

    assert "portable.triton" in [each.id for each in implementations if not each.why_not_on(NPU)]


@pytest.mark.parametrize("version", ["3.0.0", "3.5.1"])
def test_the_librarys_gpu_kernels_decline_an_older_triton(version, monkeypatch):
    folder = LIBRARY.operators["grouped_matmul"]
    (kernel,) = [each for each in own_implementations(folder) if each.id == "portable.triton"]
    call, _ = describe_call(folder.contract, cases(folder.name, float32)[0].args)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=version))

    assert kernel.prepare(call) == f"needs Triton 3.6 or newer, and this is {version}"


def test_a_chip_that_is_not_known_gets_no_other_chips_code():
    x = torch.ones(2, 8)
    call, _ = describe_call(LIBRARY.operators["swiglu"].contract, (x, x))

    answer = offered("swiglu")[0].prepare(call._replace(device=NPU._replace(arch=None)))

    assert answer == "opforge does not know which of ascend's chips this device is"
