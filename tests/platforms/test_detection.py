"""Finding SDKs, devices and PyTorch's stack, and not mistaking one vendor for another."""

import sys
from types import SimpleNamespace

import pytest

from opforge import platforms
from opforge.errors import Unavailable
from opforge.platforms import Device
from opforge.project.model import open_library
from opforge.runtime.libraries import find_library
from support import python, write
from support.sdks import SDKS

VERSIONS = {
    "rocm": "6.4.1",
    "ascend": "8.2.RC1",
    "kunlunxin": "5.0.21.47",
    "metax": "3.3.0.15",
    "musa": "4.3.0",
}
VARIABLES = {
    "rocm": ("ROCM_HOME", "ROCM_PATH"),
    "ascend": ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"),
    "kunlunxin": ("XPU_HOME", "KUNLUN_HOME"),
    "metax": ("MACA_PATH", "MACA_HOME", "MACA_ROOT"),
    "musa": ("MUSA_HOME", "MUSA_PATH", "MUSA_ROOT"),
}
NPU_SMI = """
    +---------------------------+---------------+-------------------------+
    | NPU   Name                | Health        | Power(W)    Temp(C)     |
    | Chip                      | Bus-Id        | AICore(%)   Memory(MB)  |
    +===========================+===============+=========================+
    | 0     910B4               | OK            | 87.6        48          |
    | 0                         | 0000:C1:00.0  | 0           0    / 0    |
    | 1     310P3               | Warning       | NA          41          |
    | 0     1                   | 0000:C2:00.0  | 0           0    / 0    |
    +===========================+===============+=========================+
    | NPU     Chip              | Process id    | Process name            |
    | 0       0                 | 91022         | python                  |
"""
ROCMINFO = """
    Agent 1
      Name:                    AMD Ryzen 9
      Uuid:                    CPU-XX
      Marketing Name:          AMD Ryzen 9
      Vendor Name:             CPU
    Agent 2
      Name:                    gfx1100
      Uuid:                    GPU-XX
      Marketing Name:          AMD Radeon RX 7900 XTX
      Vendor Name:             AMD
          Name:                    amdgcn-amd-amdhsa--gfx1100
"""


def test_there_are_seven():
    assert list(platforms.known()) == "cpu cuda rocm ascend kunlunxin metax musa".split()  # noqa: SIM905


def test_a_bare_machine_has_only_its_cpu(machine):
    assert machine.found() == []
    for platform in platforms.known().values():
        assert platform.device_archs() == ()
        if platform.name != "cpu":
            with pytest.raises(Unavailable, match=platform.home_variables[0]):
                platform.toolchain()


@pytest.mark.parametrize("name", SDKS)
def test_an_sdk_is_found_in_its_usual_place(name, machine):
    home, platform = machine.sdk(name), platforms.get(name)

    assert machine.found() == [name]
    assert platform.toolchain().compiler == (str(home / SDKS[name][1]),)
    assert platform.version(platform.home()) == VERSIONS[name]


@pytest.mark.parametrize(("name", "variable"), [(n, v) for n in SDKS for v in VARIABLES[n]])
def test_a_variable_outranks_the_usual_place(name, variable, machine, monkeypatch):
    machine.sdk(name)
    home = machine.sdk(name, "my sdk")

    monkeypatch.setenv(variable, f"{home}/")
    assert platforms.get(name).toolchain().compiler == (str(home / SDKS[name][1]),)

    monkeypatch.setenv(variable, "/no/such/folder")
    with pytest.raises(Unavailable, match=f"{variable} is /no/such/folder"):
        platforms.get(name).toolchain()


@pytest.mark.parametrize("name", ["rocm", "ascend", "metax", "musa"])
def test_an_sdk_is_found_through_its_compiler_on_path(name, machine):
    home = machine.sdk(name, "elsewhere")
    compiler = home / SDKS[name][1]
    (machine.bin / compiler.name).symlink_to(compiler)

    assert platforms.get(name).home() == home


def test_a_distributions_rocm_is_found_through_hipcc(machine):
    write(machine.root, {"include/hip/hip_runtime.h": ""})
    hipcc = machine.program("hipcc", "")

    assert platforms.get("rocm").toolchain().compiler == (str(hipcc),)


def test_cuda_is_found_in_nvidias_wheels(machine, monkeypatch):
    home = machine.cuda("13.0.88", "site/nvidia/cu13")
    monkeypatch.syspath_prepend(machine.root / "site")

    assert platforms.get("cuda").toolchain().home == home


def test_kunlunxins_compiler_may_be_apart_from_its_runtime(machine, monkeypatch):
    write(machine.root, {"usr/local/xpu/so/libxpurt.so": ""})
    with pytest.raises(Unavailable, match="XTDK_HOME"):
        platforms.get("kunlunxin").toolchain()

    compiler = machine.program(machine.root / "xtdk-llvm15/bin/clang++", "")
    monkeypatch.setenv("XTDK_HOME", str(machine.root / "xtdk-llvm15"))
    assert platforms.get("kunlunxin").toolchain().compiler == (str(compiler),)


@pytest.mark.parametrize(
    ("name", "tool", "report", "expected"),
    [
        (
            "cuda",
            "nvidia-smi",
            "NVIDIA H100 80GB HBM3, 9.0, 580.65.06\nTesla T4, 7.5, 580.65.06\n",
            [("NVIDIA H100 80GB HBM3", "sm_90", "580.65.06"), ("Tesla T4", "sm_75", "580.65.06")],
        ),
        ("rocm", "rocminfo", ROCMINFO, [("AMD Radeon RX 7900 XTX", "gfx1100")]),
        ("ascend", "npu-smi", NPU_SMI, [("Ascend910B4", "dav-2201"), ("Ascend310P3", "dav-2002")]),
        ("ascend", "npu-smi", "| 0  | Ascend950PR | OK |\n", [("Ascend950PR", "dav-3510")]),
        ("ascend", "npu-smi", "| 3     910B    | OK |\n", [("Ascend910B", "dav-1001")]),
        ("ascend", "npu-smi", "| 0     310B4   | OK |\n", [("Ascend310B4", "dav-3002")]),
        ("kunlunxin", "xpu-smi", "XPU 0: P800 OAM  GPU-ed733bb8\n", [("P800", "xpu3")]),
        ("kunlunxin", "xpu-smi", "XPU 0: 00000000:21:00.0\n", [("KunlunXin XPU", None)]),
        (
            "metax",
            "mx-smi",
            "GPU#0    MXC500  0000:06:00.0  Available\n",
            [("MXC500", "xcore1000")],
        ),
        ("musa", "mthreads-gmi", "GPU 0 : MTT S4000 (UUID : 1f)\n", [("MTT S4000", "mp_22")]),
    ],
)
def test_devices_are_read_from_the_vendors_tool(name, tool, report, expected, machine):
    machine.printing(tool, report)
    machine.nodes("xpuctrl")
    devices = [Device(*fields) for fields in expected]

    assert platforms.get(name).devices() == devices
    assert set(platforms.get(name).device_archs()) == {each.arch for each in devices} - {None}


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("cuda", ("nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm")),
        ("ascend", ("davinci2", "davinci10", "davinci_manager")),
        ("kunlunxin", ("xpu0", "xpu1", "xpuctrl")),
        ("musa", ("mtgpu.0", "mtgpu.1")),
    ],
)
def test_without_the_tool_device_nodes_are_counted(name, nodes, machine):
    machine.nodes(*nodes)

    assert [each.name for each in platforms.get(name).devices()] == [f"/dev/{n}" for n in nodes[:2]]
    assert machine.found() == [name]


def test_amd_architectures_come_from_the_driver(machine):
    machine.amd_gpus(90010, 90402, 90402, 90500, 110001)
    rocm = platforms.get("rocm")

    assert rocm.device_archs() == ("gfx1101", "gfx90a", "gfx942", "gfx950")


@pytest.mark.parametrize(
    ("built", "device", "runs"),
    [
        ("gfx90a", "gfx942", False),
        ("gfx942:xnack-", "gfx942", True),
        ("gfx942", "gfx942:sramecc+:xnack-", True),
        ("gfx942:xnack-", "gfx942:sramecc+:xnack-", True),
        ("gfx942:xnack+", "gfx942:sramecc+:xnack-", False),
        ("gfx11-generic", "gfx1101", True),
        ("gfx11-generic", "gfx1200", False),
        ("gfx9-4-generic", "gfx950", True),
        ("gfx9-generic", "gfx90a", False),
    ],
)
def test_which_code_runs_on_an_amd_gpu(built, device, runs):
    rocm = platforms.get("rocm")
    assert rocm.runs_on([rocm.parse_arch(built)], device) == runs


def test_rocm_without_its_flat_links_is_found_in_the_newest_core_folder(machine):
    machine.sdk("rocm", "opt/rocm/core-7.14")
    newest = machine.sdk("rocm", "opt/rocm/core-10.1")

    assert platforms.get("rocm").toolchain().home == newest


def test_rocm_from_amds_wheels(machine, monkeypatch):
    home = machine.sdk("rocm", "site/_rocm_sdk_devel")
    monkeypatch.syspath_prepend(home.parent)

    assert platforms.get("rocm").toolchain().home == home


@pytest.mark.parametrize(("version", "newer"), [("12.6.85", ()), ("12.8.93", ("sm_100", "sm_120"))])
def test_a_failing_tool_leaves_the_usual_architectures(machine, version, newer):
    machine.cuda(version)
    machine.program("nvidia-smi", "exit 9")
    cuda = platforms.get("cuda")

    assert cuda.default_archs(cuda.toolchain()) == ("sm_80", "sm_90", *newer)


@pytest.mark.parametrize(
    ("name", "inside"), [("metax", ""), ("metax", "tools/cu-bridge"), ("musa", "")]
)
def test_cuda_home_may_be_another_vendors(name, inside, machine, monkeypatch):
    home = machine.sdk(name, "elsewhere")
    if inside:
        machine.cuda(home=home / inside)
    monkeypatch.setenv("CUDA_HOME", str(home / inside))

    assert machine.found() == ([] if inside else [name])
    real = machine.cuda()
    assert platforms.get("cuda").toolchain().home == real


def test_hygon_is_neither_nvidia_nor_amd(machine, monkeypatch):
    dtk = write(machine.sdk("rocm", "opt/dtk"), {".dtk_version": "25.04"})
    shim = machine.cuda(home="opt/dtk/cuda/cuda")
    machine.amd_gpus(90106, vendor=0x1D94)
    monkeypatch.setenv("ROCM_PATH", str(dtk))
    monkeypatch.setenv("CUDA_HOME", str(shim))
    (machine.bin / "nvcc").symlink_to(shim / "bin/nvcc")

    assert machine.found() == []
    machine.amd_gpus(90106)
    machine.nodes("mkfd")
    assert machine.found() == []


def test_an_nvcc_that_is_not_nvidias_is_passed_over(machine):
    machine.printing(machine.cuda() / "bin/nvcc", "clang version 18.1.8\n")

    assert machine.found() == []


def test_namesakes_are_not_sdks(machine):
    machine.program("xpu-smi", "echo 'XPU 0: Intel Data Center GPU Max'")
    matlab = machine.program(machine.root / "matlab/bin/mcc", "")
    (machine.bin / "mcc").symlink_to(matlab)

    assert machine.found() == []


def fake_torch(version="2.11.0", **marks):
    return SimpleNamespace(
        __version__=version, version=SimpleNamespace(**{"cuda": None, "hip": None, **marks})
    )


def drivers(torch):
    candidates = (each for each in platforms.known().values() if each.torch_device == "cuda")
    return [each.name for each in candidates if each.drives(torch)]


@pytest.mark.parametrize(
    ("torch", "nodes", "expected"),
    [
        (fake_torch("2.11.0+cu130", cuda="13.0"), (), ["cuda"]),
        (fake_torch("2.11.0a0+eb65b36914.nv26.02", cuda="13.1"), (), ["cuda"]),
        (fake_torch("2.11.0+cu130", cuda="13.0"), ("nvidiactl", "mxcd", "kfd"), ["cuda"]),
        (fake_torch("2.11.0+rocm7.1", hip="7.1.25424"), ("nvidiactl",), ["rocm"]),
        (fake_torch("2.11.0+metax3.8.1.0", cuda="11.6", maca="3.8.1.0"), (), ["metax"]),
        (fake_torch(cuda="11.6", maca="3.8.1.0"), ("nvidiactl",), ["metax"]),
        (fake_torch("2.11.0+das.opt1.dtk2504", hip="6.3.0"), (), []),
        (fake_torch(hip="6.3.0"), ("kfd", "mkfd"), []),
        (fake_torch("2.11.0+corex.4.4.0", cuda="10.2"), (), []),
        (fake_torch(cuda="12.6"), ("alixpu",), []),
        (fake_torch("2.13.0+cpu"), (), []),
    ],
)
def test_torch_cuda_means_at_most_one_platform(torch, nodes, expected, machine):
    machine.nodes(*nodes)

    assert drivers(torch) == expected


def test_kunlunxins_torch_is_nvidias_build_with_a_package_on_top(machine, monkeypatch):
    monkeypatch.syspath_prepend(write(machine.root / "site", {"torch_xmlir/__init__.py": "1 / 0"}))

    assert drivers(fake_torch("2.11.0+cu118", cuda="11.8")) == ["kunlunxin"]
    assert "torch_xmlir" not in sys.modules


@pytest.mark.parametrize(
    ("name", "capability", "arch"),
    [
        ("cuda", (9, 0), "sm_90"),
        ("rocm", None, "gfx942:sramecc+:xnack-"),
        ("ascend", None, "dav-2201"),
        ("kunlunxin", (8, 6), "xpu3"),
        ("metax", (8, 0), "xcore1000"),
        ("musa", (3, 1), "mp_31"),
    ],
)
def test_each_knows_its_torch_device_and_stream(name, capability, arch, machine):
    machine.nodes("xpu0")
    machine.printing("xpu-smi", "XPU 0: P800 OAM\n")
    platform = platforms.get(name)
    device = platform.torch_device
    module = SimpleNamespace(
        current_stream=lambda index: SimpleNamespace(**{f"{device}_stream": 0x1000 + index}),
        current_device=lambda: 1,
        device_count=lambda: 2,
        get_device_capability=lambda index: capability,
        get_device_name=lambda index: "Ascend910_9391",
        get_device_properties=lambda index: SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-"),
    )
    private = SimpleNamespace(_dynamo=SimpleNamespace(guards=None))

    access = platform.open_torch_device(SimpleNamespace(_C=private, **{device: module}), 1)

    assert (access.arch, access.stream(1), access.current_index()) == (arch, 0x1001, 1)
    assert platform.parse_arch(arch) == arch


def open_npu(chip):
    npu = SimpleNamespace(get_device_name=lambda index: chip, device_count=lambda: 1)
    return platforms.get("ascend").open_torch_device(SimpleNamespace(npu=npu), 0)


@pytest.mark.parametrize(
    ("chip", "arch"),
    [
        ("Ascend910B2C", "dav-2201"),
        (
            "Ascend910B",
            "dav-1001",
        ),  # To the runtime, this is the first 910.
        ("Ascend910ProB", "dav-1001"),
        ("Ascend310B4", "dav-3002"),
        ("Ascend990", None),
    ],
)
def test_an_npu_is_not_taken_for_another_chip(chip, arch):
    assert open_npu(chip).arch == arch


@pytest.mark.parametrize(
    ("number", "name"), [(0, None), (2, None), (30, None), (29, "FRACTAL_NZ"), (50, "format 50")]
)
def test_torch_npus_private_formats_are_named(number, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(get_npu_format=lambda x: number))

    assert open_npu("Ascend310P3").private_format(object()) == name


def test_detection_imports_no_framework_and_nothing_slow():
    done = python("""
        import sys
        from opforge import platforms
        for platform in platforms.known().values():
            platform.version(platform.home()), platform.devices()
        print(sorted({"torch", "mindspore", "importlib.metadata"} & sys.modules.keys()))
    """)

    assert done.stdout == "[]\n"


@pytest.mark.gpu
def test_the_real_device_is_what_torch_says():
    import torch

    cuda = platforms.get("cuda")
    major, minor = torch.cuda.get_device_capability(0)

    assert drivers(torch) == ["cuda"]
    assert f"sm_{major}{minor}" in cuda.device_archs()
    assert cuda.why_driver_refuses(torch.version.cuda) is None
    assert "upgrade the driver" in cuda.why_driver_refuses("99.0")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert cuda.open_torch_device(torch, 0).stream(0) == stream.cuda_stream


@pytest.mark.parametrize("archs", [("sm_90", "sm_90a"), ("sm_90a", "sm_90")])
def test_a_library_said_to_run_on_later_gpus_holds_ptx_that_they_can_compile(archs):
    cuda = platforms.get("cuda")
    command = cuda.compile_command(platforms.Toolchain(("nvcc",), ("g++",)), archs)
    assert command[-1] == "-gencode=arch=compute_90,code=compute_90"
    assert cuda.runs_on(archs, "sm_100")
    assert not cuda.runs_on(["sm_90a"], "sm_100")


def test_an_architecture_as_pytorch_spells_it():
    assert platforms.get("cuda").parse_arch("9.0+PTX") == "sm_90"


@pytest.mark.parametrize(("version", "has_it"), [("11.8.89", False), ("12.0.140", True)])
def test_a_kernel_for_sm_90a_is_unavailable_before_cuda_12(version, has_it, machine, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(machine.cuda(version)))
    cuda = platforms.get("cuda")
    folder = open_library().operator("multi_matmul")

    assert (cuda.why_cannot_target(cuda.toolchain(), ["sm_90a"]) is None) == has_it
    assert cuda.why_cannot_target(cuda.toolchain(), ["sm_90"]) is None
    if not has_it:
        with pytest.raises(Unavailable, match=r"sm_90a needs CUDA 12, and nvcc is 11\.8"):
            find_library(folder, cuda, "sm_90", "cuda_hopper")
