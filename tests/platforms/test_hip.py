"""The library's GPU kernels, compiled by a real HIP compiler. Nothing here runs them."""

import pytest
from elftools.elf.elffile import ELFFile

from opforge import platforms
from opforge.diagnose.abi.gpu_code import gpu_architectures
from opforge.project.model import open_library, open_project
from support import TOOLS
from support.foreign import build_kernel

pytestmark = pytest.mark.slow

THREE_GENERATIONS = ("gfx90a", "gfx942", "gfx950")
"""Each costs seconds, so only a plain kernel and an FP8 one are built for them all."""
ROCM = platforms.get("rocm")
KERNELS = {name: each for name, each in open_library().operators.items() if each.kernels(ROCM)}


@pytest.fixture(autouse=True)
def toolchain(monkeypatch):
    monkeypatch.setenv("ROCM_HOME", str(TOOLS / "rocm"))


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_holds_code_for_amds_gpus(name):
    archs = THREE_GENERATIONS if name in ("rms_norm", "quantize") else ("gfx942",)

    library = build_kernel(KERNELS[name], ROCM, archs)

    assert gpu_architectures(library) == archs
    with library.open("rb") as file:
        tags = ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
        assert any(tag.needed.startswith("libamdhip64.so") for tag in tags)


def test_a_new_project_builds_the_same_bytes_twice(scaffold, tmp_path, monkeypatch):
    monkeypatch.setenv("CCACHE_DISABLE", "1")
    folder = open_project(scaffold).operator("scale_add")

    first = build_kernel(folder, ROCM, ["gfx1100"])
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "another"))
    second = build_kernel(folder, ROCM, ["gfx1100"])

    assert gpu_architectures(first) == ("gfx1100",)
    assert first != second
    assert first.read_bytes() == second.read_bytes()
