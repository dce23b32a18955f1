"""Kernels that link a shared library: the project's own, or one that the machine must supply."""

import shutil

import pytest

from support import edit, python, run, write
from support.wheels import build_wheel, manifest_of, unpack

ASK = """
    import ctypes, opforge
    from opforge import platforms
    from opforge.project.model import open_project
    from opforge.runtime.libraries import find_library
    try:
        path = find_library(open_project("myops").operator("scale_add"), platforms.get("cpu"), None)
        print(ctypes.CDLL(str(path)).answer())
    except opforge.Error as error:
        print(error)
"""


def make_runtime(folder):
    """libanswer.so.1, which itself links libpart.so.1."""
    sources = {
        "part.cc": "int part() { return 21; }",
        "answer.cc": 'int part(); extern "C" int answer() { return 2 * part(); }',
    }
    write(folder, sources)
    for name, flags in (("part", []), ("answer", ["-L.", "-lpart", "-Wl,-rpath,$ORIGIN"])):
        soname = f"lib{name}.so.1"
        command = ["g++", "-shared", "-fPIC", f"{name}.cc", f"-Wl,-soname,{soname}", "-o", soname]
        run(*command, *flags, cwd=folder)
        (folder / f"lib{name}.so").symlink_to(soname)


@pytest.fixture
def project(scaffold):
    kernel = scaffold / "src/myops/scale_add/cpu.cc"
    edit(kernel, "template <typename T>", 'extern "C" int answer();\ntemplate <typename T>')
    edit(kernel, "= args.alpha;", "= answer();")
    return scaffold


def wheel_with(project, settings):
    with (project / "pyproject.toml").open("a") as file:
        file.write(settings)
    return build_wheel(project, platforms="cpu")


def ask(site, **env):
    return python(ASK, env={"PYTHONPATH": site, **env}).stdout.strip()


def test_the_projects_own_libraries_travel_in_the_wheel(project, tmp_path):
    make_runtime(project / "vendor")
    settings = '[tool.opforge.build]\nlibraries = ["answer"]\nlibrary-dirs = ["vendor"]\n'
    wheel = wheel_with(project, settings)
    site = unpack(wheel, tmp_path / "site")
    shutil.rmtree(project / "vendor")

    assert "manylinux" in wheel.name
    assert ask(site) == "42"
    next(site.rglob("libpart.so.1")).write_bytes(b"\x7fELF")
    assert "damaged" in ask(site)


def test_a_vendors_runtime_is_found_by_name_or_its_absence_explained(project, tmp_path):
    make_runtime(tmp_path / "sdk")
    settings = '[tool.opforge.build]\nlibraries = ["answer"]\nlibrary-dirs = ["../sdk"]\n'
    wheel = wheel_with(project, settings)
    site = unpack(wheel, tmp_path / "site-packages")
    moved = (tmp_path / "sdk").rename(tmp_path / "moved")

    assert "-py3-none-linux_" in wheel.name
    assert manifest_of(wheel)["libraries"][0]["links"] == ["libanswer.so.1"]
    assert "needs libanswer.so.1, which is not installed; install the runtime" in ask(site)
    assert ask(site, LD_LIBRARY_PATH=moved) == "42"

    shutil.copytree(moved, site / "vendor/answer/lib")  # As a vendor's own wheel lays it out.
    assert ask(site) == "42"
    (site / "vendor/answer/lib/libpart.so.1").unlink()
    assert "does not load (libpart.so.1: cannot open" in ask(site)


def test_a_recipe_finds_its_library_on_another_machine(project, tmp_path, monkeypatch):
    make_runtime(tmp_path / "sdk/lib")
    settings = """
        [tool.opforge.build]
        needs = ["answer"]
        [tool.opforge.deps.answer]
        library = "libanswer.so"
    """
    with monkeypatch.context() as patch:
        patch.setenv("ANSWER_HOME", str(tmp_path / "sdk"))
        site = unpack(wheel_with(project, settings), tmp_path / "site")
    moved = (tmp_path / "sdk").rename(tmp_path / "moved")
    (moved / "lib/libanswer.so").unlink()  # A runtime package has only the versioned name.

    assert ask(site, ANSWER_HOME=moved) == "42"
    assert "there is no libanswer.so.1; set ANSWER_HOME" in ask(site)
