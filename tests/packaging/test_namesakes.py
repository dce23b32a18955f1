"""One process, and libraries that share a name or change under it."""

import ctypes
import itertools
import os
import shutil

import pytest
import torch

import opforge
from opforge import platforms
from opforge.cli.scaffold import create_project
from opforge.errors import BuildError
from opforge.project.model import open_package, open_project
from opforge.runtime.libraries import find_library
from support import python, write
from support.building import answering, build, configure, native, scaled, use_factor
from support.wheels import build_wheel, unpack

_serial = itertools.count()


@pytest.fixture
def name():
    """A library's name that no other test has loaded."""
    return f"helper{next(_serial)}"


@pytest.fixture
def make(tmp_path, cache, name):
    """Makes a project whose kernel gives what k() gives, from a library in its lib folder."""

    def make(package, code, *flags, folder="lib"):
        create_project(project := tmp_path / package)
        native(project / folder / f"lib{name}.so", code, *flags)
        configure(project, libraries=[name], library_dirs=[folder])
        return answering(project, "int k();", "k()", f"src/{package}/scale_add/cpu.cc")

    return make


def gives(value):
    return f"int k() {{ return {value}; }}"


def installed(project):
    site = unpack(build_wheel(project, platforms="cpu"), project.parent / "a/b/site")
    return open_package(project.name, site / project.name)


def ask(project, plugin=None):
    folder = project.operator("scale_add")
    return ctypes.CDLL(find_library(folder, platforms.get("cpu"), None, plugin)).opforge_kernel()


@pytest.mark.parametrize("opened", [open_project, installed])
@pytest.mark.parametrize("kind", ["plain", "soname", "versioned", "unique symbol"])
def test_each_project_runs_its_own_library(make, name, tmp_path, opened, kind):
    projects = []
    for value in (1, 2, 3):
        code, flags = gives(value), [f"-Wl,-soname,lib{name}.so"] * (kind != "plain")
        if kind == "versioned":
            write(tmp_path, {"versions": f"V{value} {{ global: *; }};"})
            flags.append(f"-Wl,--version-script={tmp_path}/versions")
        if kind == "unique symbol":
            variable = f"{name}_value"
            code = f"inline int {variable} = {value};\n{gives(variable)}"
        projects.append(opened(make(f"p{value}", code, "-std=c++17", *flags)))

    assert [ask(project) for project in projects * 2] == [1, 2, 3] * 2


@pytest.mark.parametrize("opened", [open_project, installed])
def test_equal_libraries_may_link_different_ones(make, name, tmp_path, opened):
    projects = []
    for value in (1, 2):
        part = native(tmp_path / f"lib{name}part.so", f"int part() {{ return {value}; }}")
        flags = (f"-L{tmp_path}", f"-l{name}part", "-Wl,-rpath,$ORIGIN")
        project = make(f"p{value}", f"int part();\n{gives('part()')}", *flags)
        part.rename(project / "lib" / part.name)
        projects.append(opened(project))

    assert [ask(project) for project in projects] == [1, 2]


def test_kernels_that_link_one_library_share_its_state(make):
    counter = "static int n = {};\nint k() {{ return ++n; }}"
    projects = [make(f"p{i}", counter.format(start)) for i, start in enumerate((0, 10, 10, 0))]

    assert [ask(open_project(project)) for project in projects] == [1, 11, 12, 2]


def test_libraries_from_outside_the_projects_are_kept_apart_too(make):
    projects = [make(f"p{value}", gives(value), folder=f"../sdk{value}") for value in (1, 2)]

    assert [ask(open_project(project)) for project in projects] == [1, 2]


def test_a_vendors_runtime_that_the_framework_loaded_is_shared(make, name, tmp_path):
    soname = f"-Wl,-soname,lib{name}.so"
    ctypes.CDLL(native(tmp_path / "frameworks.so", gives(1), soname))

    assert ask(open_project(make("linking", gives(2), soname, folder="../sdk"))) == 1
    assert ask(open_project(make("bundling", gives(3), soname))) == 3


def test_a_wheel_is_not_given_anothers_library_for_one_that_is_missing(make, tmp_path):
    assert ask(installed(make("bundling", gives(1)))) == 1
    linking = installed(make("linking", gives(2), folder="../sdk"))

    with pytest.raises(BuildError, match="only another project's own library"):
        ask(linking)


def test_a_needed_library_that_was_installed_again_is_an_error(scaffold, name, monkeypatch):
    settings = f'build.needs = ["sdk"]\ndeps.sdk.library = "lib{name}.so"'
    write(answering(scaffold, "int k();", "k()"), {"pyproject.toml": f"[tool.opforge]\n{settings}"})
    library, soname = scaffold.parent / f"sdk/lib{name}.so", f"-Wl,-soname,lib{name}.so"
    monkeypatch.setenv("SDK_HOME", str(native(library, gives(1), soname).parent))
    assert ask(open_project(scaffold)) == 1
    native(library, gives(2), soname)

    with pytest.raises(BuildError, match="has changed"):
        ask(open_project(scaffold))


def test_a_real_kernel_runs_with_its_own_library(make, name, scaffold):
    ask(open_project(make("first", gives(1))))
    native(scaffold / f"lib/lib{name}.so", gives(2))
    use_factor(scaffold, "int k();\n#define FACTOR k()")
    configure(scaffold, libraries=[name], library_dirs=["lib"])

    assert scaled(scaffold) == 2


ASK = """
    import ctypes, os, sys, opforge
    from opforge import platforms
    from opforge.project.model import open_project
    from opforge.runtime.libraries import find_library
    for path in sys.argv[2:]:
        ctypes.CDLL(path, os.RTLD_GLOBAL)
    folder = open_project(sys.argv[1]).operator("scale_add")
    try:
        print(ctypes.CDLL(find_library(folder, platforms.get("cpu"), None)).opforge_kernel())
    except opforge.Error as error:
        print(error)
"""


def test_the_search_path_yields_and_a_global_namesake_is_an_error(make, name, tmp_path):
    other = native(tmp_path / f"other/lib{name}.so", gives(1), f"-Wl,-soname,lib{name}.so")
    project = make("own", gives(2))

    assert python(ASK, project, env={"LD_LIBRARY_PATH": other.parent}).stdout == "2\n"
    assert "is loaded globally" in python(ASK, project, other).stdout


@pytest.mark.parametrize("folder", ["lib", "../sdk"])
def test_a_linked_library_that_changed_is_an_error(make, name, folder):
    project = make("mine", gives(1), folder=folder)
    assert ask(open_project(project)) == 1
    native(project / folder / f"lib{name}.so", gives(1))
    assert ask(open_project(project)) == 1
    native(project / folder / f"lib{name}.so", gives(2))

    with pytest.raises(BuildError, match=rf"(?s)lib{name}.so has changed.*start a new process"):
        ask(open_project(project))
    assert python(ASK, project).stdout == "2\n"


@pytest.mark.parametrize("first_loader", ["opforge", "another"])
def test_a_plugin_that_was_replaced_is_an_error(scaffold, tmp_path, first_loader):
    code, project = 'extern "C" long opforge_kernel() {{ return {}; }}', open_project(scaffold)
    plugin = native(tmp_path / "plugin.so", code.format(1))
    ask(project, plugin) if first_loader == "opforge" else ctypes.CDLL(plugin)
    native(plugin, code.format(2))

    with pytest.raises(BuildError, match=r"plugin\.so has changed"):
        ask(project, plugin)
    assert ask(project, plugin.rename(tmp_path / "renamed.so")) == 2


def test_registering_a_replaced_plugin_again_fails_the_call(scaffold, tmp_path, monkeypatch):
    monkeypatch.setattr("opforge.runtime.registry.additions", [])
    plugin, x = tmp_path / "plugin.so", torch.ones(1)
    shutil.copy(build(scaffold).path, plugin)
    ops = opforge.load(scaffold)
    opforge.register("myops::scale_add", "vendor.mine", plugin, platform="cpu")
    assert opforge.which(ops.scale_add, x, x).impl == "vendor.mine"

    use_factor(scaffold, "#define FACTOR 2")
    os.replace(shutil.copy(build(scaffold).path, tmp_path / "new.so"), plugin)
    opforge.register("myops::scale_add", "vendor.mine", plugin, platform="cpu")
    with pytest.raises(opforge.Error, match="has changed"):
        ops.scale_add(x, x)


def test_a_plugin_that_failed_to_load_may_be_mended(scaffold, tmp_path):
    code = 'int k();\nextern "C" long opforge_kernel() { return k(); }\n'
    with pytest.raises(OSError, match="undefined symbol"):
        ask(open_project(scaffold), native(tmp_path / "plugin.so", code))

    assert ask(open_project(scaffold), native(tmp_path / "plugin.so", code + gives(3))) == 3


def test_a_wheel_that_was_installed_again_is_an_error(scaffold, tmp_path):
    old = installed(answering(scaffold, answer="1"))
    assert ask(old) == 1
    shutil.rmtree(old.root)
    assert ask(installed(scaffold)) == 1
    shutil.rmtree(old.root)
    new = installed(answering(scaffold, answer="2"))

    with pytest.raises(BuildError, match="has changed since this process loaded it"):
        ask(new)
    with pytest.raises(BuildError, match="was installed again"):
        ask(old)
