import json
import re
import sys

import pytest

from opforge import deps
from opforge.deps.recipe import find_recipe
from opforge.errors import Error, Unavailable
from support import TOOLS, cli, python, write
from support.recipes import call_version, version_project


@pytest.mark.slow
def test_an_operator_runs_the_copy_that_was_chosen(site):
    project = version_project(site.root / "project", "rccl", "rccl/rccl.h")
    site.system_copy(version=1)
    site.commit("mine", version=2)
    site.install("--custom-branch", "mine")
    assert call_version(project, env={"LD_LIBRARY_PATH": site.rocm / "lib"}) == 2
    site.install()
    assert call_version(project, env={"LD_LIBRARY_PATH": site.prefix / "lib"}) == 1


def test_a_loaded_copy_is_shared_unless_another_was_asked_for(site):
    site.system_copy(version=1)
    site.commit("mine", version=2)
    site.install("--custom-branch", "mine")
    site.install()
    code = """
        import ctypes, os, sys
        from opforge import Error, deps
        ctypes.CDLL(sys.argv[1])
        print(deps.preload("rccl", {}))
        os.environ["RCCL_HOME"] = os.environ["ROCM_HOME"]
        try:
            deps.preload("rccl", {})
        except Error as error:
            print(error)
        """
    shared, refusal = python(code, site.prefix / "lib/librccl.so.1").stdout.splitlines()
    assert shared == f"{site.prefix}/lib/librccl.so.1"
    assert refusal.endswith(f"LD_PRELOAD={site.rocm}/lib/librccl.so")


def test_a_ready_built_kernel_gets_its_soname_without_headers_or_a_compiler(site):
    site.system_copy(version=1)
    tables = {"rccl": {"header": "absent.h"}}
    code = """
        import json, sys
        from opforge import Error, deps
        for soname in ("librccl.so.9", "librccl.so.1"):
            try:
                print(deps.preload("rccl", json.loads(sys.argv[1]), ["libm.so.6", soname]))
            except Error as error:
                print(error)
        """
    for env in ({}, {"ROCM_HOME": site.root, "LD_LIBRARY_PATH": site.rocm / "lib"}):
        absent, found = python(code, json.dumps(tables), env=env | {"PATH": ""}).stdout.splitlines()
        assert absent.startswith("there is no librccl.so.9")
        assert found == f"{site.rocm}/lib/librccl.so.1"


def test_a_ready_built_kernel_gets_the_source_build_that_was_chosen(site):
    site.system_copy(version=1)
    site.commit("mine", version=2)
    site.install("--custom-branch", "mine")
    done = python("from opforge import deps; print(deps.preload('rccl', {}, ['librccl.so.1']))")
    assert done.stdout == f"{site.prefix}/lib/librccl.so.1\n"


def test_the_variable_wins_and_may_name_a_prefix_or_its_lib_folder(site, monkeypatch):
    site.system_copy(version=1)
    other = write(site.root / "other", {"lib64/librccl.so": "", "include/rccl/rccl.h": ""})
    for setting in (other, f"{other}/lib64/", "~/other"):
        monkeypatch.setenv("HOME", str(site.root))
        monkeypatch.setenv("RCCL_HOME", str(setting))
        found = deps.locate("rccl", {})
        assert found.library == other / "lib64/librccl.so"
        assert found.include == (other / "include", other / "include/rccl")
    with pytest.raises(Unavailable, match="cannot load"):
        deps.preload("rccl", {})
    monkeypatch.setenv("RCCL_HOME", str(site.root))
    with pytest.raises(Unavailable, match=r"RCCL_HOME chose .*, which has no librccl\.so"):
        deps.locate("rccl", {})


def test_a_chosen_build_that_vanished_is_not_quietly_replaced(site):
    site.system_copy(version=1)
    site.commit("mine")
    site.install("--custom-branch", "mine")
    site.prefix.rename(site.root / "moved")
    with pytest.raises(Unavailable, match="run opforge deps install rccl again"):
        deps.locate("rccl", {})


def test_cublaslt_comes_from_the_toolkit_else_from_a_wheel(site, monkeypatch):
    toolkit, packages = site.root / "cuda", site.root / "site-packages"
    monkeypatch.setenv("CUDA_HOME", str(toolkit))
    monkeypatch.setattr(
        sys, "path", [str(packages), *(p for p in sys.path if "-packages" not in p)]
    )
    write(toolkit, {"lib64/libcublasLt.so": ""})  # A runtime alone, with no header.
    with pytest.raises(Unavailable, match=r"cublasLt\.h in .* pip install nvidia-cublas"):
        deps.locate("cublaslt", {})
    for home, library in [
        (packages / "nvidia/cublas", "lib/libcublasLt.so.12"),
        (packages / "nvidia/cu13", "lib/libcublasLt.so.13"),
        (toolkit, "lib64/libcublasLt.so"),
    ]:
        write(home, {library: "", "include/cublasLt.h": ""})
        assert deps.locate("cublaslt", {}).library == home / library


def test_an_absent_library_skips_the_build_with_the_next_step(site):
    project = version_project(site.root / "project", "rccl", "rccl.h")
    (target,) = json.loads(cli("build", project, "--json").stdout)["targets"]
    assert target["status"] == "skipped"
    assert "run opforge deps install rccl" in target["reason"]


def test_a_project_changes_only_the_keys_that_it_gives():
    recipe = find_recipe(" RCCL ", {"rccl": {"subfolder": "new", "env": {"AMDGPU_TARGETS": "a"}}})
    assert (recipe.subfolder, recipe.branch) == (("new",), "rocm-7.0.0")
    assert recipe.env["AMDGPU_TARGETS"] == ("a",)
    assert "ROCM_HOME" in recipe.env


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("rcl", None, "did you mean 'rccl'"),
        ("mine", {}, 'library = "libmine.so"'),
        ("mine", "libmine.so", "must be a table"),
        ("../mine", {"library": "a.so", "variable": "A"}, "needs a name"),
        ("mine", {"library": "a.so", "source": "a"}, "needs commands"),
        ("rccl", {"sub-folder": "a"}, "did you mean 'subfolder'"),
        ("rccl", {"build": ["make", "install"]}, "each is a list of strings"),
        ("rccl", {"branch": 7.0}, "a string"),
        ("rccl", {"env": {"A": 1}}, 'env = { NAME = "text" }'),
        ("rccl", {"build": [["echo", "$(nproc)"]]}, "stray $"),
        ("rccl", {"search": "vendor"}, "relative folder"),
        ("rccl", {"subfolder": "../up"}, "a folder inside another"),
    ],
)
def test_a_wrong_recipe_says_what_is_wrong(name, table, message):
    with pytest.raises(Error, match=re.escape(message)):
        deps.locate(name, {} if table is None else {name: table})


@pytest.mark.slow
def test_an_operator_calls_the_real_nccl_from_nvidias_wheel(site):
    wheel = TOOLS / "nvidia/nvidia/nccl"
    project = version_project(site.root / "project", "nccl", "nccl.h")
    toolkit = find_recipe("nccl", {}).variables()["CUDA_HOME"]
    with (project / "pyproject.toml").open("a") as file:  # Whatever NCCL the machine has is not it.
        file.write(f'build.include = ["{toolkit}/include"]\ndeps.nccl.search = []\n')
    env = {"PYTHONPATH": TOOLS / "nvidia"}

    answer = json.loads(cli("deps", "install", "nccl", "--json", env=env, cwd=project).stdout)
    assert (answer["origin"], answer["library"]) == ("system", f"{wheel}/lib/libnccl.so.2")
    declared = re.search(r"#define NCCL_VERSION_CODE (\d+)", (wheel / "include/nccl.h").read_text())
    assert call_version(project, env=env) == int(declared[1])
