import struct
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opforge import platforms
from opforge.diagnose.abi.check import check
from opforge.diagnose.abi.gpu_code import gpu_architectures, serves
from opforge.errors import Error
from support import TOOLS, run
from support.abi import shared_library

KERNEL = "__attribute__((global)) void kernel(float *x) { *x = 1; }"


def with_section(path, name, data):
    path.with_suffix(".bin").write_bytes(data)
    code = f'asm(".section {name},\\"a\\"\\n.incbin \\"{path.with_suffix(".bin")}\\"\\n.text");'
    return shared_library(path, code)


@pytest.fixture(scope="module")
def fatbin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    (folder / "kernel.cu").write_text(KERNEL)
    targets = ["arch=compute_80,code=sm_80", "arch=compute_90a,code=[sm_90a,compute_90a]"]
    flags = [f"-gencode={target}" for target in targets]
    run("nvcc", "-fatbin", "-Xfatbin=-compress-all", *flags, "kernel.cu", cwd=folder)
    return (folder / "kernel.fatbin").read_bytes()


@pytest.fixture(scope="module")
def cuda_library(tmp_path_factory, fatbin):
    return with_section(tmp_path_factory.mktemp("cuda") / "a.so", ".nv_fatbin", fatbin * 2)


def bundle(*archs):
    names = [b"host-x86_64-unknown-linux-gnu-", *(b"hipv4-amdgcn-amd-amdhsa--" + a for a in archs)]
    entries = b"".join(struct.pack("<QQQ", 4096, 0, len(name)) + name for name in names)
    return b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(names)) + entries


def compressed(version, plain):
    packed = zlib.compress(plain)
    sizes = {1: "I", 2: "II", 3: "QQ"}[version]
    total = 16 + struct.calcsize(f"<{sizes}") + len(packed)
    fields = (total, len(plain))[-len(sizes) :]
    return b"CCOB" + struct.pack(f"<HH{sizes}8x", version, 0, *fields) + packed


def test_cuda_machine_code_and_ptx_are_told_apart(cuda_library):
    assert gpu_architectures(cuda_library) == ("compute_90a", "sm_80", "sm_90a")


def test_a_library_without_gpu_code_has_no_architectures(tmp_path):
    assert gpu_architectures(shared_library(tmp_path / "a.so", "int x;")) == ()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_bundle_of_a_section_is_read(tmp_path, version):
    parts = [
        compressed(version, bundle(b"gfx942:xnack-")),
        bundle(b"gfx90a"),
        compressed(version, bundle(b"gfx1100")),
    ]
    library = with_section(
        tmp_path / "a.so", ".hip_fatbin", b"".join(p.ljust(4096, b"\0") for p in parts)
    )
    assert gpu_architectures(library) == ("gfx1100", "gfx90a", "gfx942")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--offload-compress"]])
def test_real_hip_bundles_are_read(tmp_path, flags):
    (tmp_path / "kernel.hip").write_text(KERNEL)
    run(
        *(TOOLS / "rocm/llvm/bin/clang++", "-nogpuinc", "-nogpulib", "--offload-device-only"),
        *("--offload-arch=gfx90a", "--offload-arch=gfx942", *flags, "kernel.hip", "-o", "bundle"),
        cwd=tmp_path,
    )
    data = (tmp_path / "bundle").read_bytes()
    assert data.startswith(b"CCOB") == bool(flags)
    library = with_section(tmp_path / "a.so", ".hip_fatbin", data)
    assert gpu_architectures(library) == ("gfx90a", "gfx942")


@pytest.mark.parametrize(
    ("arch", "device", "runs"),
    [
        ("sm_80", "sm_86", True),
        ("sm_86", "sm_80", False),
        ("sm_80", "sm_90", False),
        ("compute_80", "sm_120", True),
        ("compute_90", "sm_89", False),
        ("sm_90a", "sm_90", True),
        ("compute_90a", "sm_100", False),
        ("sm_100f", "sm_103", True),
        ("compute_100f", "sm_120", False),
    ],
)
def test_which_code_runs_on_which_gpu(arch, device, runs):
    assert serves(arch, device, platforms.get("cuda")) == runs


@pytest.mark.parametrize(
    ("devices", "lacking"), [((), []), (("sm_86", "sm_90"), []), (("sm_75", "sm_90"), ["sm_75"])]
)
def test_check_reports_each_gpu_without_code(cuda_library, monkeypatch, devices, lacking):
    monkeypatch.setattr(type(platforms.get("cuda")), "device_archs", lambda self: devices)
    verdict = check(cuda_library)
    assert [(p.kind, p.fix) for p in verdict.problems] == [
        ("missing-gpu-arch", f"rebuild it for {arch}") for arch in lacking
    ]
    assert bool(verdict.notes) == (not devices)


@pytest.mark.parametrize("section", [".nv_fatbin", ".hip_fatbin"])
def test_damaged_gpu_code_is_read_or_refused(tmp_path, fatbin, section):
    code = (
        fatbin if section == ".nv_fatbin" else bundle(b"gfx90a") + compressed(3, bundle(b"gfx942"))
    )
    library = with_section(tmp_path / "a.so", section, code)
    whole = library.read_bytes()
    start = whole.index(code)

    @settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @given(st.dictionaries(st.integers(0, 200), st.sampled_from([0, 1, 2, 127, 255]), min_size=1))
    def attempt(edits):
        data = bytearray(whole)
        for offset, value in edits.items():
            data[start + offset] = value
        library.unlink()
        library.write_bytes(data)
        try:
            assert all(
                arch.startswith(("sm_", "compute_", "gfx")) for arch in gpu_architectures(library)
            )
        except Error as error:
            assert "GPU code" in str(error)

    attempt()
