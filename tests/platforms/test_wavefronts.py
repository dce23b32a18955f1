"""GPU kernels, run on the host in wavefronts of more than 32 lanes. See native/wavefronts.h."""

import pytest

from opforge import platforms
from opforge.project.model import open_library, open_project
from support import edit
from support.foreign import build_host, build_kernel, wrong_answers

METAX = platforms.get("metax")
KERNELS = {name: each for name, each in open_library().operators.items() if each.kernels(METAX)}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return (build_host(tmp_path_factory.mktemp("host")),)


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_kernel_is_right_on_64_lanes(name, machine, cache, host, tmp_path):
    machine.sdk("metax")

    library = build_kernel(KERNELS[name], METAX)

    assert wrong_answers(KERNELS[name], host, library, tmp_path) == []


def test_musa_runs_the_same_source_on_128_lanes(machine, cache, host, tmp_path):
    machine.sdk("musa")

    library = build_kernel(KERNELS["rms_norm"], platforms.get("musa"))

    assert wrong_answers(KERNELS["rms_norm"], host, library, tmp_path) == []


@pytest.mark.parametrize(
    ("one", "right"),
    [
        ("gpu::shuffle_xor(1.0f, 16)", True),
        ("__shfl_xor_sync(0xFFFFFFFF, 1.0f, 16)", False),
    ],
)
def test_assuming_32_lanes_is_noticed(one, right, machine, scaffold, host, tmp_path):
    machine.sdk("metax")
    source = scaffold / "src/myops/scale_add/gpu.cu"
    edit(source, "  const int64_t step", f"  alpha *= {one};\n  const int64_t step")
    folder = open_project(scaffold).operator("scale_add")

    problems = wrong_answers(folder, host, build_kernel(folder, METAX), tmp_path)

    assert (problems == []) is right, problems
