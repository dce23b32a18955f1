"""opforge installed outside its checkout, and projects built by the real installers, offline."""

import os
import re
import shutil
import sys
import tarfile

import pytest

from opforge import toml
from support import TOOLS, edit, run
from support.docs import blocks, fences
from support.tutorial import follow_tutorial
from support.wheels import (
    OFFLINE,
    bare_machine,
    build_wheel,
    copy_of_repository,
    lend_torch,
    manifest_of,
    names,
    new_venv,
    pip,
    tool,
    unpack,
)

pytestmark = pytest.mark.slow

CALL = """
import torch, opforge, myops
with opforge.trace() as calls:
    print(myops.scale_add(torch.tensor([1.0, 2.0]), torch.ones(2), 3.0).tolist(), calls[0].impl)
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "uv-cache"))
    for name, value in OFFLINE.items():
        if value is None:
            monkeypatch.delenv(name, raising=False)
        else:
            monkeypatch.setenv(name, str(value))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return copy_of_repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def own_wheel(repository, tmp_path_factory):
    """Built from the sdist, which lies beside it."""
    out = tmp_path_factory.mktemp("own")
    run(sys.executable, "-m", "build", "--no-isolation", "-o", out, repository, env=OFFLINE)
    (wheel,) = out.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def builder(own_wheel, tmp_path_factory):
    """A venv with opforge and no framework."""
    venv = new_venv(tmp_path_factory.mktemp("builder"), own_wheel, "pip", "build")
    assert run(venv / "bin/python", "-c", "import torch", env=OFFLINE, check=False).returncode
    return venv


@pytest.fixture(scope="module")
def user(own_wheel, tmp_path_factory):
    """A venv with opforge and PyTorch."""
    venv = new_venv(tmp_path_factory.mktemp("user"), own_wheel, "pip", "build")
    lend_torch(venv)
    where = run(venv / "bin/python", "-c", "import opforge; print(opforge.__file__)", env=OFFLINE)
    assert where.stdout.startswith(str(venv))
    return venv


def new_project(venv, folder):
    run(venv / "bin/opforge", "new", folder / "myops")
    return folder / "myops"


def test_opforges_own_archives(own_wheel, repository):
    assert re.fullmatch(r"opforge-[\d.]+-cp310-abi3-manylinux_2_\d+_\w+\.whl", own_wheel.name)
    sources = run("git", "ls-files", cwd=repository / "src").stdout.splitlines()
    packed = {name for name in names(own_wheel) if name.startswith("opforge/")}
    assert packed == {*sources, "opforge/runtime/_caller.abi3.so"}
    with tarfile.open(next(own_wheel.parent.glob("*.tar.gz"))) as sdist:
        assert not [name for name in sdist.getnames() if name.endswith((".so", ".whl"))]


def test_auditwheel_agrees_with_our_tags(own_wheel, scaffold):
    for wheel in (own_wheel, build_wheel(scaffold, platforms="cpu")):
        report = " ".join(run(tool("auditwheel"), "show", wheel).stdout.split())
        theirs = re.search(r'following platform tag: "manylinux_2_(\d+)', report)[1]
        assert f"-manylinux_2_{max(int(theirs), 17)}_" in wheel.name


@pytest.mark.parametrize("isolated", [True, False], ids=["isolated", "not isolated"])
@pytest.mark.parametrize("front_end", ["pip", "build", "uv"])
def test_each_front_end_builds_the_same_wheel(builder, tmp_path, front_end, isolated):
    python, out = builder / "bin/python", tmp_path / "out"
    command, no_isolation = {
        "pip": ([python, "-m", "pip", "wheel", "-w", out], "--no-build-isolation"),
        "build": ([python, "-m", "build", "-o", out], "--no-isolation"),
        "uv": (
            [tool("uv"), "build", "--no-index", "-p", python, "-o", out],
            "--no-build-isolation",
        ),
    }[front_end]
    project = new_project(builder, tmp_path)

    run(*command, *[no_isolation] * (not isolated), "-C", "platforms=cpu", project)

    (wheel,) = out.glob("*.whl")
    assert wheel.read_bytes() == build_wheel(project, platforms="cpu").read_bytes()


@pytest.mark.parametrize("flags", [[], ["--no-build-isolation"]], ids=["isolated", "not isolated"])
def test_an_editable_install_rebuilds_an_edited_kernel(user, tmp_path, flags):
    project = new_project(user, tmp_path)
    pip(user, "install", *flags, "-e", project)
    try:
        assert run(user / "bin/python", "-c", CALL).stdout == "[4.0, 7.0] vendor.cpu\n"
        edit(project / "src/myops/scale_add/cpu.cc", "+ y[i]", "- y[i]")
        assert run(user / "bin/python", "-c", CALL).stdout == "[2.0, 5.0] vendor.cpu\n"
    finally:
        pip(user, "uninstall", "-y", "myops")


def test_the_manual(user, tmp_path):
    env = {"PATH": f"{user / 'bin'}:{os.environ['PATH']}"}
    first, *others = [body for info, body in fences("docs/wheels.md") if info == ["sh"]]
    try:
        assert "tensor([2., 2.])" in run("bash", "-ec", first, cwd=tmp_path, env=env).stdout
        with (tmp_path / "myops/pyproject.toml").open("a") as file:
            file.write(blocks("docs/wheels.md", "toml")[0])
        run("bash", "-ec", "".join(others), cwd=tmp_path, env=env)
    finally:
        pip(user, "uninstall", "-y", "myops")

    (wheel,) = tmp_path.glob("myops/dist/*.whl")
    assert [entry["archs"] for entry in manifest_of(wheel)["libraries"]] == [[], ["sm_80", "sm_90"]]
    assert not [name for name in names(wheel) if name.endswith((".cc", ".cu"))]


def test_the_tutorial_with_opforge_from_its_wheel(own_wheel, tmp_path):
    venv = new_venv(tmp_path / "venv", own_wheel, "pip")
    lend_torch(venv)
    (tmp_path / "work").mkdir()
    follow_tutorial(venv / "bin", tmp_path / "work")


def test_the_tutorial_with_opforge_from_a_git_url(repository, tmp_path):
    venv = new_venv(tmp_path / "venv", f"git+{repository.as_uri()}", "pip")
    lend_torch(venv)
    commit = run("git", "rev-parse", "HEAD", cwd=repository).stdout.strip()
    settings = toml.loads((new_project(venv, tmp_path) / "pyproject.toml").read_text())
    assert settings["build-system"]["requires"] == [f"opforge @ git+{repository.as_uri()}@{commit}"]
    (tmp_path / "work").mkdir()
    follow_tutorial(venv / "bin", tmp_path / "work")


def test_opforges_wheel_can_hold_the_library_ready_built(repository, tmp_path):
    checkout = shutil.copytree(repository, tmp_path / "checkout")
    for contract in list(checkout.glob("src/opforge/ops/**/op.py")):
        if contract.parent.name != "rms_norm":  # One operator shows it, in a fraction of the time.
            contract.unlink()
    before = set(checkout.glob("src/**/*"))
    (command,) = [body for info, body in fences("docs/wheels.md") if info == ["sh", "checkout"]]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    run("bash", "-ec", f"{command.strip()} --wheel", cwd=checkout, env={"PATH": path})
    assert set(checkout.glob("src/**/*")) == before

    (wheel,) = checkout.glob("dist/*.whl")
    site = unpack(wheel, tmp_path / "site")
    code = f"""
import torch, opforge
from opforge import ops, platforms
from opforge.project.model import open_library
from opforge.runtime.libraries import find_library
assert opforge.__file__.startswith({str(site)!r})
with opforge.trace() as calls:
    print(ops.rms_norm(torch.full((2,), 3.0), torch.ones(2), 0.0).tolist(), calls[0].impl)
try:
    find_library(open_library().operator("rms_norm"), platforms.get("cuda"), "sm_80")
except opforge.Error as error:
    print(error)
"""
    env = bare_machine(tmp_path / "home") | {"PYTHONPATH": site}
    called, uncovered = run(sys.executable, "-c", code, env=env).stdout.splitlines()
    assert called == "[1.0, 1.0] vendor.cpu"
    assert "nvcc" in uncovered  # It went on to build from source.
    assert [entry["platform"] for entry in manifest_of(wheel)["libraries"]] == ["cpu", "cuda"]


def test_one_wheel_file_runs_under_pytorch_and_mindspore(own_wheel, scaffold, tmp_path):
    site = tmp_path / "site"
    for wheel in (own_wheel, build_wheel(scaffold, platforms="cpu")):
        unpack(wheel, site)
    shutil.rmtree(scaffold)
    code = """
import sys, mindspore as ms, opforge.mindspore
ops = opforge.mindspore.load("myops")
x, y = ms.Tensor([1.0, 2.0], ms.float32), ms.Tensor([1.0, 1.0], ms.float32)
print(ops.scale_add(x, y, 3.0).asnumpy().tolist(), "torch" in sys.modules)
"""
    env = bare_machine(tmp_path / "home") | {"PYTHONPATH": site}

    assert run(sys.executable, "-c", CALL, env=env).stdout == "[4.0, 7.0] vendor.cpu\n"
    done = run(TOOLS / "mindspore-2.10.0/bin/python", "-c", code, env=env, cwd=tmp_path)
    assert done.stdout.endswith("[4.0, 7.0] False\n")
