"""A wheel, once installed: it runs with nothing else, and says what is wrong when it cannot."""

import json
import shutil
from pathlib import Path

import pytest

from opforge import platforms
from opforge.cli.scaffold import create_project
from opforge.errors import BuildError, Unavailable
from opforge.project.manifest import Library, Skip, read_manifest
from opforge.project.model import open_package, open_project
from opforge.runtime.libraries import find_library, kernel_names
from support import cli, python, run, write
from support.wheels import bare_machine, build_wheel, edited_manifest, unpack

CALL = """
    import torch, opforge, myops
    with opforge.trace() as calls:
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        y = myops.scale_add(x, torch.ones(2), alpha=3.0)
    y.sum().backward()
    print(calls[0].impl, y.tolist(), x.grad.tolist())
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    project = tmp_path_factory.mktemp("source") / "myops"
    create_project(project)
    out = tmp_path_factory.mktemp("dist")
    built = build_wheel(project, out, platforms="cpu cuda", archs="sm_90")
    shutil.rmtree(project)
    return built


@pytest.fixture
def package(wheel, tmp_path):
    return unpack(wheel, tmp_path / "site") / "myops"


def library(package, platform, arch=None):
    folder = open_package("myops", package).operator("scale_add")
    assert kernel_names(folder, platforms.get(platform))
    return find_library(folder, platforms.get(platform), arch)


def test_it_runs_with_no_compiler_and_writes_nothing(package, tmp_path):
    (package / "_opforge/cuda/scale_add.so").write_bytes(b"")  # No concern of a call on the CPU.
    for name in ("cpu.cc", "gpu.cu"):  # A project may leave its sources out.
        (package / "scale_add" / name).unlink()
    env = bare_machine(tmp_path / "home") | {"PYTHONPATH": package.parent}
    before = set(tmp_path.rglob("*"))

    done = python(CALL, env=env | {"PYTHONDONTWRITEBYTECODE": 1}, cwd=tmp_path)

    assert done.stdout == "vendor.cpu [4.0, 7.0] [3.0, 3.0]\n"
    assert "opforge" not in done.stderr
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.gpu
def test_it_runs_on_the_gpu_with_no_compiler(scaffold, tmp_path):
    site = unpack(build_wheel(scaffold, platforms="cuda"), tmp_path / "site")
    env = bare_machine(tmp_path / "home")
    code = f"""
    import sys, torch
    sys.path.insert(0, {str(site)!r})
    torch.set_default_device("cuda")
    """
    assert python(code + CALL, env=env).stdout == "vendor.cuda [4.0, 7.0] [3.0, 3.0]\n"


def test_a_newer_manifest_leaves_the_reference_running_and_says_to_upgrade(package):
    (package / "_opforge/manifest.json").write_text('{"format": 2, "all": "changed"}')

    done = python(CALL, env={"PYTHONPATH": package.parent})

    assert done.stdout == "reference.torch [4.0, 7.0] [3.0, 3.0]\n"
    assert "has format 2, and this opforge reads up to 1; upgrade opforge" in done.stderr


def test_a_gpu_that_it_has_no_code_for(package):
    with pytest.raises(Unavailable, match=r"device is sm_80; .* -C archs=sm_90,sm_80"):
        library(package, "cuda", "sm_80")
    assert library(package, "cpu") == package / "_opforge/cpu/scale_add.so"


@pytest.mark.parametrize(
    ("driver", "device", "said"),
    [
        (12080, "sm_90", "the driver runs up to CUDA 12; upgrade the driver"),
        (13000, "sm_90", "cuda/scale_add.so"),
        (13000, "sm_100", "only PTX for sm_100, from CUDA 13.2.51, and the driver compiles up to"),
        (13020, "sm_100", "cuda/scale_add.so"),
    ],
)
def test_the_driver_must_be_as_new_as_the_toolkit(package, tmp_path, driver, device, said):
    """With a stand-in for the driver, which only reports its version."""
    source = f"int cuDriverGetVersion(int* version) {{ *version = {driver}; return 0; }}"
    run("g++", "-xc", "-shared", "-fPIC", "-", "-o", tmp_path / "libcuda.so.1", input=source)
    with edited_manifest(package) as manifest:
        assert manifest["libraries"][1]["toolkit"][0].isdigit()
        manifest["libraries"][1]["toolkit"] = "13.2.51"
    code = f"""
        from opforge import platforms
        from opforge.project.model import open_project
        from opforge.runtime.libraries import find_library
        folder = open_project("myops").operator("scale_add")
        print(find_library(folder, platforms.get("cuda"), {device!r}))
    """
    done = python(
        code, env={"PYTHONPATH": package.parent, "LD_LIBRARY_PATH": tmp_path}, check=False
    )
    assert said in (done.stdout if said.endswith(".so") else done.stderr)


def test_a_platform_that_it_was_built_without_is_not_compiled_on_the_spot(package):
    with pytest.raises(Unavailable, match=r"without rocm \(it was not among.*=rocm,cpu,cuda$"):
        library(package, "rocm")


def test_another_abi_version(package):
    with edited_manifest(package) as manifest:
        manifest["opforge"], manifest["libraries"][1]["abi_version"] = "7.0", 2
    with pytest.raises(Unavailable, match=r"ABI version 2.*install opforge 7\.0"):
        library(package, "cuda", "sm_90")
    assert library(package, "cpu").is_file()


@pytest.mark.parametrize("damage", ["cut short", "one bit", "deleted"])
def test_a_damaged_library_is_never_loaded(package, damage):
    path = package / "_opforge/cuda/scale_add.so"
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.unlink()
    if damage != "deleted":
        path.write_bytes(data[:5000] if damage == "cut short" else data)

    with pytest.raises(BuildError, match=r"(?s)myops is damaged.*scale_add\.so.*--force-reinstall"):
        library(package, "cuda", "sm_90")
    assert library(package, "cpu").is_file()


@pytest.mark.parametrize(
    "text",
    [None, "", "[]", '{"format": 1}', '{"format": "1"}', '{"format": 1, "opf', "[" * 100_000],
    ids=lambda text: str(text)[:20],
)
def test_a_damaged_manifest(package, text):
    (package / "_opforge/manifest.json").unlink()
    if text is not None:
        (package / "_opforge/manifest.json").write_text(text)
    with pytest.raises(BuildError, match=r"(?s)damaged.*manifest\.json.*--force-reinstall"):
        library(package, "cpu")


def test_a_manifest_names_no_file_outside_its_package(package):
    with edited_manifest(package) as manifest:
        manifest["libraries"][0]["path"] = "../other.so"
    with pytest.raises(BuildError, match="not a path inside the package"):
        library(package, "cpu")


def test_keys_that_a_later_opforge_adds_are_passed_over(package):
    with edited_manifest(package) as manifest:
        manifest["signed_by"] = manifest["libraries"][0]["size"] = 1
        manifest["libraries"].append(manifest["libraries"][0] | {"platform": "quantum"})
    assert library(package, "cpu").is_file()


def test_format_1_reads_as_it_always_has():
    manifest = read_manifest(Path(__file__).parent / "fixtures/format_1")

    assert manifest.opforge == "0.1.0"
    assert manifest.entry("scale_add", "cuda") == Library(
        operator="scale_add",
        platform="cuda",
        archs=("sm_90",),
        abi_version=1,
        path="_opforge/cuda/scale_add.so",
        digest="sha256:b97f14944840ae60e1a60fed5df765a533c8e3253f8b2f3f5f57ab9db39d276a",
        toolkit="13.0.88",
    )
    assert manifest.entry("scale_add", "rocm") == Skip(
        "scale_add", "rocm", "it was not among the chosen platforms"
    )


def test_commands_take_an_installed_package_by_name(package, tmp_path):
    env = {"PYTHONPATH": package.parent}
    (operator,) = json.loads(cli("list", "myops", "--json", env=env).stdout)["operators"]
    reasons = {each["impl"]: each["reason"] for each in operator["implementations"]}
    assert reasons["vendor.cpu"] is None
    assert "built without rocm" in reasons["vendor.rocm"]

    refused = cli("build", "myops", env=env, check=False)
    assert refused.returncode == 1
    assert "installed from a wheel" in refused.stderr


def test_it_is_not_mistaken_for_the_project_that_it_is_installed_inside(package, tmp_path):
    write(tmp_path, {"pyproject.toml": "[tool.opforge]\nunknown = 1\n"})
    assert open_project(package).manifest.entry("scale_add", "cpu").abi_version == 1
