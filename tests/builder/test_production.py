"""A warm cache is enough: for any device that it covers, with no compiler and no new process."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import opforge
from opforge import platforms
from opforge.errors import BuildError, Unavailable
from opforge.project.model import open_project
from opforge.runtime.libraries import find_library, why_unavailable
from support import cli, python, run, write
from support.building import (
    answer,
    answering,
    build,
    configure,
    native,
    needs_nvcc,
    scaled,
    wrapper,
)
from support.docs import blocks

GPU_KERNEL = "src/myops/scale_add/gpu.cu"


def find(project, platform="cpu", arch=None):
    return find_library(open_project(project).operator("scale_add"), platforms.get(platform), arch)


@pytest.fixture
def slim(monkeypatch, tmp_path):
    """Call it to remove every compiler."""

    def remove():
        monkeypatch.delenv("CXX", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path / "nowhere"))
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    return remove


@pytest.fixture
def forbid_processes(monkeypatch):
    def refuse(command, **options):
        pytest.fail(f"{command} was started")

    return lambda: monkeypatch.setattr(subprocess, "Popen", refuse)


def test_a_hit_starts_no_process_and_writes_nothing(scaffold, cache):
    build(scaffold)
    before = {path: path.stat().st_ctime_ns for path in cache.rglob("*")}
    program = """
        import sys, torch, opforge
        starts = ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", "os.exec")
        sys.addaudithook(lambda event, details: event in starts and print(details))
        with opforge.policy(prefer="vendor.cpu", strict=True):
            print(opforge.load(sys.argv[1]).scale_add(torch.ones(1), torch.ones(1)).item())
    """

    assert python(program, scaffold).stdout == "2.0\n"
    assert {path: path.stat().st_ctime_ns for path in cache.rglob("*")} == before


@needs_nvcc
def test_a_cache_built_with_no_gpu_serves_the_devices_that_it_covers(
    scaffold, slim, forbid_processes
):
    answering(scaffold, answer="1", source=GPU_KERNEL)
    both = build(scaffold, "cuda", ["sm_80", "sm_90"]).path
    older = find(scaffold, "cuda", "sm_75")  # Its PTX would run anywhere, but more slowly.
    forbid_processes()

    assert older != both
    for _ in ("with nvcc", "without"):
        assert {find(scaffold, "cuda", arch) for arch in ("sm_80", "sm_86", "sm_90")} == {both}
        assert find(scaffold, "cuda", "sm_75") == older
        slim()
    for device in ("sm_70", "sm_100"):  # Nothing shows that the driver could compile that PTX.
        with pytest.raises(Unavailable, match="has no bin/nvcc"):
            find(scaffold, "cuda", device)
    write(scaffold, {"src/myops/scale_add/build.toml": 'cuda.archs = ["sm_90a"]'})
    with pytest.raises(Unavailable, match="has no bin/nvcc"):
        find(scaffold, "cuda", "sm_90")


@pytest.mark.gpu
def test_the_gpu_runs_what_was_built_for_a_common_set(scaffold, slim, monkeypatch):
    own = "sm_{}{}".format(*torch.cuda.get_device_capability())
    build(scaffold, "cuda", ["sm_80", own])
    slim()
    monkeypatch.setenv("OPFORGE_BUILD", "never")
    x = torch.ones(3, device="cuda")

    with opforge.policy(prefer="vendor.cuda", strict=True):
        assert opforge.load(scaffold).scale_add(x, x, alpha=2.0).tolist() == [3, 3, 3]


def test_it_works_with_the_compiler_removed(scaffold, slim):
    build(scaffold)
    slim()

    assert scaled(scaffold) == 1
    assert build(scaffold).status == "cached"
    folder = open_project(scaffold).operator("scale_add")
    assert why_unavailable(folder, platforms.get("cpu"), None) is None


def test_a_slim_image_has_new_metadata_and_lacks_what_only_a_build_reads(
    scaffold, tmp_path, slim, monkeypatch, cache
):
    sdk = write(tmp_path / "sdk", {"include/k.h": "int k();"})
    native(sdk / "libk.a", "int k() { return 1; }")
    configure(scaffold, include=[f"{sdk}/include"], library_dirs=[str(sdk)], libraries=["k"])
    monkeypatch.setenv("CXX", str(wrapper(scaffold, 'exec c++ "$@"')))
    library = build(answering(scaffold, "#include <k.h>", "k()")).path

    (scaffold / "my compiler").unlink()
    shutil.rmtree(sdk)
    for folder in (scaffold, cache):
        shutil.copytree(folder.rename(f"{folder}.old"), folder, symlinks=True)
    slim()

    assert find(scaffold) == library


def test_a_wrapper_may_outlive_its_compiler(scaffold, tmp_path, monkeypatch):
    sdk = write(tmp_path / "sdk", {"k.h": "#define ANSWER 1"})
    real = wrapper(sdk, f'exec c++ -isystem {sdk} "$@"')
    monkeypatch.setenv("CXX", str(wrapper(tmp_path, f'exec "{real}" "$@"')))
    library = build(answering(scaffold, "#include <k.h>")).path
    shutil.rmtree(sdk)

    assert find(scaffold) == library


def test_a_needed_library_wants_no_headers_in_a_slim_image(scaffold, tmp_path, slim, monkeypatch):
    sdk = write(tmp_path / "sdk", {"include/slim.h": "int slim();"})
    native(sdk / "lib/libslim.so.1", "int slim() { return 5; }", "-Wl,-soname,libslim.so.1")
    (sdk / "lib/libslim.so").symlink_to("libslim.so.1")
    recipe = '[tool.opforge]\nbuild.needs = ["slim"]\n[tool.opforge.deps.slim]\nheader = "slim.h"'
    write(scaffold, {"pyproject.toml": f'{recipe}\nlibrary = "libslim.so"'})
    monkeypatch.setenv("SLIM_HOME", str(sdk))
    library = build(answering(scaffold, "#include <slim.h>", "slim()")).path
    shutil.rmtree(sdk / "include")
    (sdk / "lib/libslim.so").unlink()
    folder, cpu = open_project(scaffold).operator("scale_add"), platforms.get("cpu")

    for _ in ("with a compiler", "without"):
        assert why_unavailable(folder, cpu, None) is None
        assert find(scaffold) == library
        slim()
    assert answer(scaffold) == 5
    (sdk / "lib/libslim.so.1").unlink()
    assert "has no libslim.so.1" in why_unavailable(folder, cpu, None)


@pytest.mark.parametrize("change", ["edited", "removed", "shadowed", "edited outside"])
def test_without_a_compiler_a_stale_library_is_still_refused(scaffold, tmp_path, slim, change):
    write(tmp_path, {"myops/include/a.h": "#define ANSWER 1", "sdk/b.h": ""})
    configure(scaffold, include=["include", "../sdk"])
    build(answering(scaffold, '#include "a.h"\n#include <b.h>'))
    slim()
    path = {"shadowed": "myops/src/myops/scale_add/a.h", "edited outside": "sdk/b.h"}.get(
        change, "myops/include/a.h"
    )
    write(tmp_path, {path: "#define ANSWER 2"})
    if change == "removed":
        (tmp_path / path).unlink()

    with pytest.raises(Unavailable, match=rf"no C\+\+ compiler.*{path} has changed"):
        find(scaffold)


@pytest.mark.parametrize("compiler", ["present", "removed"])
def test_never_is_an_error_that_names_a_command_which_works(
    scaffold, tmp_path, monkeypatch, slim, forbid_processes, compiler
):
    project, programs = scaffold.rename(tmp_path / "my ops"), os.environ["PATH"]
    monkeypatch.setenv("OPFORGE_BUILD", " Never ")
    if compiler == "removed":
        slim()
    with pytest.raises(BuildError, match="OPFORGE_BUILD=never forbids") as refusal:
        opforge.load(project).scale_add(torch.ones(1), torch.ones(1))

    program, *arguments = shlex.split(str(refusal.value).partition("that setting: ")[2])
    assert program == "opforge"
    cli(*arguments, env={"OPFORGE_BUILD": None, "PATH": programs})
    forbid_processes()
    assert scaled(project) == 1
    answering(project, answer="2")
    with pytest.raises(BuildError, match=r"cpu\.cc has changed"):
        find(project)


def test_under_never_the_build_command_only_checks(scaffold):
    never = {"OPFORGE_BUILD": "never"}
    refused = cli(
        "build", answering(scaffold, answer="1"), "--platform=cpu", env=never, check=False
    )
    assert refused.returncode == 1 and "OPFORGE_BUILD=never" in refused.stderr

    build(scaffold)
    assert cli("build", scaffold, "--platform=cpu", env=never).stdout.startswith("cached")


def test_the_manuals_example_leaves_a_warm_cache(scaffold):
    script = 'opforge() { "$PYTHON" -m opforge "$@"; }\n' + blocks("docs/building.md", "sh")[-1]
    answering(scaffold, answer="1").joinpath(GPU_KERNEL).unlink()

    done = run("bash", "-ec", script, cwd=scaffold, env={"PYTHON": sys.executable})

    assert [line.split()[0] for line in done.stdout.splitlines()] == ["built", "cached"]


def test_a_wrong_value_is_refused_even_when_the_cache_is_warm(scaffold, monkeypatch):
    build(answering(scaffold, answer="1"))
    monkeypatch.setenv("OPFORGE_BUILD", "nevr")

    for action in (find, build):
        with pytest.raises(opforge.Error, match=r"(?s)cannot be 'nevr'.*did you mean 'never'"):
            action(scaffold)
