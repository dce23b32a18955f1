"""The example's graph passes, under real MindSpores whose hash tables differ."""

import json
import shutil

import pytest

from opforge.frameworks.mindspore.passes.installation import Installation
from support import REPOSITORY, docs, edit
from support.mindspore import VERSIONS, root, script, under_mindspore
from support.wheels import build_wheel, unpack

pytestmark = pytest.mark.slow
EXAMPLE = REPOSITORY / "examples/mindspore_passes"
SOURCES = 'sources = ["passes/*.cc"]'
REGISTER = """
    import sys
    import opforge.mindspore

    try:
        opforge.mindspore.register_plugin(sys.argv[1], "passes")
    except opforge.Error as error:
        print(error)
    print("still running")
"""


def copy_example(tmp_path, old, new):
    project = shutil.copytree(EXAMPLE, tmp_path / "example")
    edit(project / "pyproject.toml", old, new)
    return project


def passes_fire(project, tmp_path, **options):
    program = REPOSITORY / "tests/mindspore/inside/run_passes.py"
    done = under_mindspore(program, project, cwd=tmp_path, **options)
    report = json.loads(done.stdout.splitlines()[-1])
    (before, training_before), (after, training_after) = report["before"], report["after"]
    assert before["counts"] == {"Exp": 1, "Cos": 1, "Add": 1, "Neg": 1, "Sub": 0}
    assert after["counts"] == {"Exp": 3, "Cos": 1, "Add": 0, "Neg": 0, "Sub": 1}
    assert after["results"] == before["results"]
    assert (training_before["counts"]["Exp"], training_after["counts"]["Exp"]) == (1, 2)
    assert training_after["results"] == training_before["results"]
    return report["library"]


def test_the_layouts_differ():
    assert [Installation(root(each)).abi[-2:] for each in VERSIONS] == [
        (False, "flat"),
        (False, "node"),
    ]


def test_one_checkout_is_built_for_each_mindspore_and_its_passes_fire(tmp_path):
    libraries = {passes_fire(EXAMPLE, tmp_path, version=version) for version in VERSIONS}
    assert len(libraries) == 2


def test_the_passes_fire_when_cmake_builds_them(tmp_path):
    passes_fire(copy_example(tmp_path, SOURCES, 'cmake = "passes"'), tmp_path, version="2.9.0")


def test_a_wheel_needs_no_compiler_and_another_mindspore_refuses_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MINDSPORE_ROOT", str(root("2.10.0")))
    site = unpack(build_wheel(EXAMPLE, tmp_path / "dist"), tmp_path / "venv/lib/site")
    (tmp_path / "home").touch()  # No cache can be made under a file.
    bare = {"PATH": "", "OPFORGE_CACHE_DIR": tmp_path / "home/cache"}
    assert passes_fire("mindspore_passes", tmp_path, path=[site], env=bare).startswith(str(site))

    done = script(tmp_path, REGISTER, "mindspore_passes", path=[site], version="2.9.0")
    assert "built for another MindSpore\n  needs: MindSpore 2.10.0" in done.stdout
    assert "found: MindSpore 2.9.0" in done.stdout


def test_a_plugin_that_would_crash_is_an_error_message(tmp_path):
    # MindSpore's hash header as it ships, which is what a build by hand would use.
    shipped = root("2.9.0") / "include/third_party/robin_hood_hashing"
    flag = json.dumps(f"-iquote{shutil.copytree(shipped, tmp_path / 'hashing')}")
    project = copy_example(tmp_path, SOURCES, f"flags = [{flag}]\n{SOURCES}")
    done = script(tmp_path, REGISTER, project, version="2.9.0")
    assert "failed a trial with MindSpore 2.9.0" in done.stdout
    assert "the trial process crashed" in done.stdout and "still running" in done.stdout


def test_a_misnamed_pass_is_an_error_message(tmp_path):
    done = script(tmp_path, REGISTER, copy_example(tmp_path, "FoldAddNeg =", "FoldAdd ="))
    assert "failed a trial" in done.stdout and "FoldAddNeg" in done.stdout


def test_the_manual_shows_the_examples_settings():
    (settings,) = docs.blocks("docs/mindspore.md", "toml")
    assert settings in (EXAMPLE / "pyproject.toml").read_text()
