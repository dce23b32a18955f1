"""examples/cutlass_gemm: headers from a pip package, and a Hopper kernel with a fallback."""

import pytest
import torch

import opforge
from opforge.build.project import build_project
from opforge.project.model import open_project
from support import REPOSITORY, TOOLS, ran

pytestmark = pytest.mark.slow
EXAMPLE = REPOSITORY / "examples/cutlass_gemm"


@pytest.fixture(autouse=True)
def cutlass(monkeypatch):
    assert (TOOLS / "cutlass").is_dir(), "run .ci/install/cutlass.sh"
    monkeypatch.syspath_prepend(TOOLS / "cutlass")


def test_it_builds_for_hopper_with_tma_and_wgmma():
    hopper, general = build_project(open_project(EXAMPLE), ["cuda"], ["sm_90"])

    assert hopper.path and general.path, hopper.reason or general.reason
    assert (hopper.archs, general.archs) == (("sm_90a",), ("sm_90",))
    assert b"MainloopSm90TmaGmmaWarpSpecialized" in hopper.path.read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("k", [200, 3])
def test_it_runs_where_it_can_and_the_general_kernel_elsewhere(k):
    x, weight = (torch.randn(rows, k, device="cuda").bfloat16() for rows in (130, 72))
    with opforge.trace() as calls:
        result = opforge.load(EXAMPLE).linear(x, weight)

    takes_it = k % 8 == 0 and torch.cuda.get_device_capability() == (9, 0)
    assert ran(calls) == ["linear vendor.cuda_hopper" if takes_it else "linear vendor.cuda"]
    torch.testing.assert_close(result, (x.float() @ weight.float().T).bfloat16())
