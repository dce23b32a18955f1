"""The library's CPU kernels, cross-compiled for aarch64 and run under qemu."""

import pytest
from elftools.elf.elffile import ELFFile

from opforge import platforms
from opforge.build.recipe import INCLUDE
from opforge.project.model import open_library
from support import run
from support.foreign import build_host, build_kernel, wrong_answers

pytestmark = pytest.mark.slow

CROSS = "aarch64-linux-gnu-g++"
QEMU = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
CPU = platforms.get("cpu")
# The libraries that a kernel needs are installed for this machine only.
KERNELS = {
    name: folder
    for name, folder in open_library().operators.items()
    if folder.kernels(CPU) and not folder.options(CPU).needs
}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return (*QEMU, build_host(tmp_path_factory.mktemp("host"), CROSS))


def test_neon_is_what_runs(tmp_path):
    source = """
        #include <opforge/simd.h>
        int main() { puts(opforge::simd::level() == opforge::simd::Level::neon ? "neon" : "not"); }
    """
    run(CROSS, "-std=c++17", f"-I{INCLUDE}", "-xc++", "-", "-o", tmp_path / "level", input=source)

    assert run(*QEMU, tmp_path / "level").stdout == "neon\n"


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_agrees_with_the_reference(name, host, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", CROSS)

    library = build_kernel(KERNELS[name], CPU)

    with library.open("rb") as file:
        assert ELFFile(file).get_machine_arch() == "AArch64"
    assert wrong_answers(KERNELS[name], host, library, tmp_path) == []
