"""Vendors' types beside ours, shared memory, and launches that overlap."""

import shutil

import pytest
import torch

import opforge
from opforge import platforms
from opforge.project.model import open_project
from support import REPOSITORY, TOOLS, write
from support.building import build
from support.foreign import build_kernel

TYPED = REPOSITORY / "tests/projects/typed"
VENDORS = (
    "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n#include <cuda_fp8.h>\n#include <mma.h>\n"
)
USES = """
__global__ void twice(half2* x) { *x = __hadd2(*x, *x); }
const void* read(const Args& args) {
  args.x.data<__half>(), args.x.data<__nv_bfloat16>(), args.x.data<__nv_fp8_e5m2>();
  return args.x.data<half>(), args.x.data<__nv_fp8_e4m3>();
}
static_assert(opforge::dtype_of<__half> == opforge::dtype_of<opforge::half>);
static_assert(opforge::dtype_of<__nv_bfloat16> == opforge::dtype_of<bfloat16>);
static_assert(opforge::dtype_of<__nv_fp8_e4m3> == opforge::dtype_of<float8_e4m3fn>);
static_assert(opforge::dtype_of<__nv_fp8_e5m2> == opforge::dtype_of<float8_e5m2>);
static_assert(std::is_same_v<half, HALF>);
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "half"),
    [
        (VENDORS, "", "__half"),
        ("", VENDORS, "opforge::half"),
        ("#define OPFORGE_VENDOR_HALF\n", VENDORS, "__half"),
    ],
)
def test_cudas_headers_may_come_in_any_order(scaffold, before, after, half):
    source = scaffold / "src/myops/scale_add/gpu.cu"
    source.write_text(before + source.read_text() + after + USES.replace("HALF", half))

    assert build(scaffold, "cuda", ["sm_90"]).status == "built"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "archs"), [("cuda", ["sm_80", "sm_89", "sm_90"]), ("rocm", ["gfx942"])]
)
def test_the_types_and_launches_compile(platform, archs, monkeypatch):
    monkeypatch.setenv("ROCM_HOME", str(TOOLS / "rocm"))
    for folder in open_project(TYPED).operators.values():
        assert build_kernel(folder, platforms.get(platform), archs).is_file()


@pytest.mark.gpu
@pytest.mark.parametrize("overlap", [False, True])
def test_shared_memory_goes_beyond_48_kb_up_to_the_devices_limit(overlap):
    typed = opforge.load(TYPED)
    most = torch.cuda.get_device_properties().shared_memory_per_block_optin // 4
    for count in (100, 49 * 256, most, 100):
        x = torch.randn(count, device="cuda")
        assert torch.equal(typed.late_flip(x, overlap)[0], x.flip(0))

    with pytest.raises(opforge.Error, match=f"with {4 * most + 4} bytes of dynamic shared memory"):
        typed.late_flip(torch.randn(most + 1, device="cuda"), overlap)
    assert torch.equal(typed.late_flip(x, overlap)[0], x.flip(0))


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_launches_overlap_only_where_the_code_can_wait(arch, tmp_path):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs Hopper or later")
    project = shutil.copytree(TYPED, tmp_path / "typed")
    write(project, {"src/typed/late_flip/build.toml": f'cuda.archs = ["{arch}"]'})
    late_flip, x = opforge.load(project).late_flip, torch.randn(20_000, device="cuda")
    delay = 50_000_000  # Far longer than the host takes between two launches.
    late_flip(x, True)  # Loading a kernel waits for the device.

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = late_flip(x, True, delay)
    graph.replay()

    for out, early in late_flip(x, True, delay), replayed:
        assert torch.equal(out, x.flip(0)) and bool(early) == (arch == "sm_90")
    assert not late_flip(x, False, delay)[1]


@pytest.mark.gpu
@pytest.mark.parametrize(("arch", "seen"), [("sm_80", [0, 0]), ("sm_90", [1, 0])])
def test_old_code_does_not_start_early_behind_new_code(arch, seen, tmp_path):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs Hopper or later")
    project = shutil.copytree(TYPED, tmp_path / "typed")
    write(project, {"src/typed/peek/build.toml": f'cuda.archs = ["{arch}"]'})
    typed, flag = opforge.load(project), torch.zeros((), dtype=torch.int32, device="cuda")

    for _ in range(2):  # The first round builds and loads.
        typed.hold(flag, 200_000_000)
        got = typed.peek(flag).tolist()

    assert got == seen
