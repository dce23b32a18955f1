import json
import os
import selectors
import shutil
import sys
import time

import pytest
from typer.testing import CliRunner

from opforge.cli.app import make_app
from opforge.errors import Error
from opforge.platforms import tools
from support import cli, python, run, write

H100 = "NVIDIA H100, 9.0, {}\n"


def doctor(*arguments):
    return CliRunner().invoke(make_app("doctor"), ["doctor", *arguments], catch_exceptions=False)


def findings():
    """Each finding as one line, by its kind."""
    found = json.loads(doctor("--json").stdout)["findings"]
    return {each["kind"]: "{severity}: {summary}; {fix}".format(**each) for each in found}


@pytest.fixture(autouse=True)
def install(machine, monkeypatch):
    """Hides the real packages, and gives a way to install stand-ins that cannot be imported."""
    site = machine.root / "site"
    site.mkdir()
    doctor("--json")  # Whatever the command line imports is imported while it can be.
    monkeypatch.setattr(sys, "path", [str(site), *(p for p in sys.path if "-packages" not in p)])
    monkeypatch.delitem(sys.modules, "torch", raising=False)

    def add(name, version, **marks):
        lines = [f"{key}: Optional[str] = {value!r}" for key, value in marks.items()]
        files = {
            f"{name}/__init__.py": "raise SystemExit('a framework was imported')",
            f"{name}/version.py": "\n".join([f"__version__ = {version!r}", *lines]),
            f"{name}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n",
        }
        write(site, files)

    return add


@pytest.fixture
def gpu(machine):
    """A sound CUDA 12.8 machine, whose gcc is 12."""
    machine.printing("nvidia-smi", H100.format("570.86.10") * 2)
    machine.printing("g++", "g++ (Debian 12.2.0-14) 12.2.0\n")
    return machine.cuda("12.8.93")


def test_a_sound_machine_fits_one_screen(gpu, install):
    install("torch", "2.11.0+cu128", cuda="12.8", hip=None)

    done = doctor("--require", "cuda", "--require", "CPU")
    report = json.loads(doctor("--json").stdout)

    assert done.exit_code == 0
    assert len(done.stdout.splitlines()) <= 24
    for expected in ("2 x NVIDIA H100 (sm_90, driver 570.86.10)", "torch 2.11.0+cu128", "Nothing"):
        assert expected in done.stdout
    assert report["platforms"][1] == {
        "name": "cuda",
        "home": str(gpu),
        "compiler": str(gpu / "bin/nvcc"),
        "version": "12.8.93",
        "devices": [{"name": "NVIDIA H100", "arch": "sm_90", "driver": "570.86.10"}] * 2,
        "usable": True,
        "reason": None,
    }


@pytest.mark.parametrize(("theirs", "severity"), [("13.0", "warning"), ("12.6", "note")])
def test_nvcc_against_torchs_cuda(theirs, severity, gpu, install):
    install("torch", "2.11.0", cuda=theirs)

    finding = findings()["cuda-version-mismatch"]

    assert finding.startswith(
        f"{severity}: nvcc is 12.8.93, and PyTorch was built with CUDA {theirs}"
    )


def test_another_stacks_torch_is_not_compared_with_nvcc(gpu, install):
    install("torch", "2.11.0+metax3.8", cuda="11.6", maca="3.8")

    assert list(findings()) == ["torch-lacks-device"]


@pytest.mark.parametrize(
    ("banner", "check", "fix"),
    [
        ("g++ (GCC) 15.1.1 20250425", None, "CXX=g++-14"),
        ("g++ (Debian 12.2.0-14) 12.2.0", "#if __GNUC__ > 11\n", "CXX=g++-11"),
        ("Ubuntu clang version 21.1.0", "clang version must be less than 20", "CXX=clang++-19"),
    ],
)
def test_a_host_compiler_that_nvcc_rejects(banner, check, fix, gpu, machine, monkeypatch):
    monkeypatch.setenv("CXX", str(machine.printing("chosen", banner)))
    if check:
        write(gpu, {"include/crt/host_config.h": check})

    assert fix in findings()["host-compiler-too-new"]
    assert doctor("--require", "cuda").exit_code == 1
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-allow-unsupported-compiler")
    assert findings() == {}


@pytest.mark.slow
def test_the_real_nvcc_rejects_what_doctor_says_it_will(monkeypatch):
    monkeypatch.undo()

    report = cli("doctor", env={"CXX": "clang++-22"})
    real = run("nvcc", "-ccbin", "clang++-22", "-E", "-x", "cu", os.devnull, check=False)

    assert "rejects clang 22" in report.stdout
    assert "unsupported clang version" in real.stderr
    assert "rejects" not in cli("doctor").stdout


def test_a_host_compiler_without_cxx17(machine):
    machine.printing("g++", "g++ (GCC) 4.8.5 20150623 (Red Hat 4.8.5-44)\n")

    assert "gcc 4.8.5 cannot compile C++17" in findings()["host-compiler-too-old"]
    assert doctor("--require", "cpu").exit_code == 1


def test_a_c_compiler_in_cxx_is_not_usable():
    gcc = shutil.which("gcc", path=os.defpath)
    done = cli("doctor", "--require", "cpu", env={"CXX": gcc}, check=False)

    assert done.returncode == 1
    assert "CXX is gcc, a C compiler" in done.stderr


def test_a_driver_too_old_to_know_the_question(gpu, machine):
    script = """
        case "$1" in
          *compute_cap*) echo 'Field "compute_cap" is not a valid field to query.'; exit 2 ;;
          --query*) echo 'Tesla T4, 470.57.02' ;;
          *) echo "| Driver Version: 470.57.02    CUDA Version: $RUNS |" ;;
        esac
    """
    machine.program("nvidia-smi", script.replace("$RUNS", "11.4"))
    assert "too old for nvcc 12.8.93; install driver 525" in findings()["driver-too-old"]
    assert doctor("--require", "cuda").exit_code == 1

    machine.program("nvidia-smi", script.replace("$RUNS", "12.8"))  # With cuda-compat.
    assert findings() == {}


@pytest.mark.parametrize(
    ("nvcc", "capability", "fix"),
    [
        ("13.0.88", "7.0", "CUDA 12"),
        ("12.4.131", "12.0", "CUDA 12.8"),
        ("12.8.93", "12.1", "CUDA 12.9"),
        ("12.9.86", "11.0", "CUDA 13.0"),
    ],
)
def test_a_toolkit_that_cannot_build_for_the_device(nvcc, capability, fix, gpu, machine):
    machine.cuda(nvcc)
    machine.printing("nvidia-smi", f"GPU, {capability}, 580.65.06\n")

    assert fix in findings()["unsupported-gpu-arch"]


def test_an_sdk_with_no_device_is_reported_and_fails_only_if_required(machine):
    home = machine.sdk("metax")

    required = doctor("--require", "metax", "--json")

    assert str(home) in findings()["sdk-without-device"]
    assert doctor().exit_code == 0
    assert required.exit_code == 1
    assert json.loads(required.stdout)["ok"] is False
    assert "metax is required, and is not usable: no device was found" in required.stderr


def test_a_device_with_no_sdk(machine):
    machine.nodes("xpu0")

    assert "set XPU_HOME" in findings()["no-compiler"]
    assert doctor("--require", "kunlunxin").exit_code == 1
    machine.sdk("kunlunxin")
    assert doctor("--require", "kunlunxin").exit_code == 0


def test_canns_environment_and_its_fix(machine, monkeypatch):
    script = (
        write(machine.sdk("ascend").parent, {"set_env.sh": "export FROM_CANN=1"}) / "set_env.sh"
    )
    write(script.parent / "latest", {"runtime/version.info": "Version=9.0.0\n"})
    machine.nodes("davinci0")
    assert f"opforge env --platform ascend --source {script}" in findings()["cann-env-not-set"]
    assert doctor("--require", "ascend").exit_code == 1

    arguments = ["env", "--platform", "ascend", "--source", str(script), "--format", "json"]
    for name, value in json.loads(CliRunner().invoke(make_app("env"), arguments).stdout).items():
        monkeypatch.setenv(name, value)

    assert findings() == {}
    assert doctor("--require", "ascend").exit_code == 0


@pytest.mark.parametrize(
    ("packages", "kinds"),
    [
        ({"mindspore": "2.10.0", "numpy": "2.4.6"}, ["mindspore-numpy-2"]),
        ({"mindspore": "2.10.0", "numpy": "1.26.4"}, []),
        ({"torch": "2.8.0", "numpy": "2.4.6"}, ["torch-too-old"]),
        ({"torch": "2.9.0"}, []),
        ({"torch": "2.11.0", "torch_npu": "2.9.0.post1"}, ["torch-port-mismatch"]),
    ],
)
def test_frameworks_against_each_other(packages, kinds, install):
    for name, version in packages.items():
        install(name, version)

    assert list(findings()) == kinds


def test_a_device_that_needs_the_vendors_torch_package(machine, install):
    machine.sdk("musa")
    machine.nodes("mtgpu.0")
    install("torch", "2.11.0+cpu")
    assert "install torch_musa" in findings()["torch-lacks-device"]

    install("torch_musa", "2.11.0")
    assert findings() == {}


def test_rocm_against_torchs(machine, install):
    machine.sdk("rocm")
    machine.amd_gpus(90402)
    install("torch", "2.11.0+rocm7.1", cuda=None, hip="7.1.25424")

    assert list(findings()) == ["rocm-version-mismatch"]


def test_rocms_own_number_is_not_hips(machine, install):
    hip = "HIP_VERSION_MAJOR=7\nHIP_VERSION_MINOR=16\n"
    write(machine.sdk("rocm"), {".info/version": "10.1.0\n", "share/hip/version": hip})
    machine.amd_gpus(90402)
    install("torch", "2.13.0+rocm10.1", cuda=None, hip="7.16.0", rocm="10.1.0")

    assert findings() == {}


@pytest.mark.parametrize(
    ("version", "marks", "nodes", "port"),
    [
        ("2.8.0+metax3.3.0.2", {"cuda": "11.6"}, ["mxcd"], None),
        ("2.5.1+cu118", {"cuda": "11.8"}, ["xpu0"], None),
        ("2.7.1+corex.4.4.0", {"cuda": "10.2"}, [], None),
        ("2.8.0a0+5228986c39.nv25.06", {"cuda": "12.9"}, [], None),
        ("2.7.1+cpu", {}, ["davinci0"], "torch_npu"),
        ("2.7.1", {}, [], "torch_musa"),
    ],
)
def test_a_vendors_torch_is_never_to_be_replaced_from_an_index(
    version, marks, nodes, port, machine, install
):
    machine.nodes(*nodes)
    install("torch", version, **marks)
    if port:
        install(port, version)

    found = findings()

    assert "from the vendor" in found["torch-too-old"]
    assert not any("pip install" in text for text in found.values())


@pytest.mark.parametrize(("version", "kinds"), [("8.2.RC1", ["cann-too-old"]), ("8.5.0", [])])
def test_cann_too_old_for_ascend_c(version, kinds, machine):
    write(machine.sdk("ascend"), {"runtime/version.info": f"Version={version}\n"})
    machine.nodes("davinci0")

    assert [kind for kind in findings() if kind != "cann-env-not-set"] == kinds


def test_settings_that_get_in_the_way(gpu, machine, monkeypatch):
    machine.nodes("nvidia0")
    monkeypatch.setenv("CUDA_HOME", str(machine.sdk("musa", "musa")))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("MACA_PATH", "/no/such/folder")
    monkeypatch.setattr(os, "access", lambda path, mode: "/dev/" not in str(path))

    found = findings()

    assert "Moore Threads" in found["another-vendors-sdk"]
    assert "unset CUDA_VISIBLE_DEVICES" in found["devices-hidden"]
    assert "MACA_PATH is /no/such/folder" in found["wrong-setting"]
    assert "dev/nvidia0" in found["device-not-permitted"]


def test_tools_that_hang_or_crash_are_findings(machine):
    machine.program("nvidia-smi", "trap '' TERM; sleep 600")
    machine.program(machine.cuda() / "bin/nvcc", "sleep 600")
    machine.program("npu-smi", "kill -SEGV $$")
    machine.program("mx-smi", r"printf 'no \033[2Jdriver\n' >&2; exit 3")
    machine.program("mthreads-gmi", "exec yes")

    done = doctor("--require", "cpu")

    assert done.exit_code == 0
    for expected in (
        "error: cuda: nvidia-smi hung: it gave no answer in 5 s",
        "error: cuda: nvcc hung",
        "error: ascend: npu-smi crashed with signal 11 (Segmentation fault)",
        r"error: metax: mx-smi exited with status 3: no \x1b[2Jdriver",
        "error: musa: mthreads-gmi printed more than 16 MiB",
    ):
        assert expected in done.stdout


def test_a_hung_tool_is_ended_with_its_children(machine):
    with pytest.raises(tools.ToolFailure, match="hung"):
        tools.run([machine.program("tool", 'sleep 600 & echo $! >"$0.child"; wait')], 1)

    child = int((machine.bin / "tool.child").read_text())
    for _ in range(100):
        if not is_running(child):
            break
        time.sleep(0.05)
    assert not is_running(child)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_tool_that_leaves_a_helper_running_is_not_waited_for(machine):
    helper = int(tools.run([machine.program("tool", "sleep 600 & echo $!")]))

    assert is_running(helper)
    os.kill(helper, 9)


def test_a_busy_machine_loses_none_of_what_a_tool_printed(machine, monkeypatch):
    select = selectors.PollSelector.select

    def descheduled(self, timeout=None):
        time.sleep(0.2)
        return select(self, timeout)

    monkeypatch.setattr(selectors.PollSelector, "select", descheduled)

    assert tools.run([machine.program("tool", "echo NVIDIA H100")]) == "NVIDIA H100\n"


def test_a_tool_that_prints_too_much_and_ends_is_refused_too(machine, monkeypatch):
    monkeypatch.setattr(tools, "_MAX_OUTPUT_BYTES", 3)

    with pytest.raises(tools.ToolFailure, match="printed more than"):
        tools.run([machine.program("tool", "echo four")])


def test_a_pytorch_whose_build_cannot_be_read_is_not_said_to_lack_devices(machine, monkeypatch):
    monkeypatch.setattr("opforge.diagnose.doctor_frameworks.torch_build", lambda: None)
    installed = {"torch": "2.11.0"}
    monkeypatch.setattr(
        "opforge.diagnose.doctor_frameworks.installed_versions", lambda _: installed
    )

    assert "was not built for these devices" not in doctor().stdout


def test_an_unknown_platform_is_refused():
    with pytest.raises(Error, match="did you mean 'kunlunxin'"):
        doctor("--require", "kunlun")


def test_the_real_frameworks_are_listed_and_never_imported():
    done = python("""
        import sys
        from opforge.diagnose.doctor import examine
        listed = examine().frameworks
        print("torch" in listed, "numpy" in listed, sorted(listed.keys() & sys.modules))
    """)

    assert done.stdout == "True True []\n"


@pytest.mark.gpu
def test_the_real_gpu_is_usable(monkeypatch):
    monkeypatch.undo()

    report = json.loads(cli("doctor", "--require", "cuda", "--json").stdout)

    assert [each["name"] for each in report["platforms"] if each["usable"]] == ["cpu", "cuda"]
    assert report["platforms"][1]["devices"][0]["driver"]
