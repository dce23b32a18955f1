"""The second promise: a project, a wheel and a plugin from the release open whole, and run."""

import json
import sys

import pytest
import tomli

from support import cli, run, write
from support.wheels import bare_machine, unpack

from . import WRITTEN, released, stored
from .growth import breaks
from .surface import plugins


def use(program, *arguments, env=None):
    assert run(sys.executable, WRITTEN / program, *arguments, env=env).stdout == "done\n"


def test_the_project_runs(project):
    use("use_project.py", project)


def test_the_project_passes_verify(project):
    results = json.loads(cli("verify", project, "--device=cpu", "--json").stdout)["results"]

    assert {(each["op"], each["impl"]) for each in results if each["calls"]} == {
        ("pick", "vendor.cpu"),
        ("weigh", "vendor.cpu"),
        ("weigh", "reference.torch"),
        ("weigh_backward", "portable.plain"),
        ("weigh_backward", "reference.torch"),
    }


def test_the_project_uses_every_settings_key_and_they_are_read(project, tmp_path):
    table = tomli.loads((project / "pyproject.toml").read_text())["tool"]["opforge"]
    build, passes = table["build"], table["plugins"]
    used = {
        "": {*table},
        "build.cpu": {*build, *build["cuda"], *build["rocm"]},
        "deps.any": {*table["deps"]["offset"]},
        "plugins.any": {*passes["listed"], *passes["configured"]},
    }
    for name, facts in released()["settings"].items():
        assert set(facts["offers"]) <= used[name]

    built = cli("build", project, "--platform=mindspore", "--json", check=False)
    assert [each["name"] for each in json.loads(built.stdout)["targets"]] == list(passes)
    variables = json.loads(cli("env", project, "--platform=cpu", "--format=json").stdout)
    assert variables == {"OLDOPS_LEVEL": "3", "OLDOPS_PATH": str(project / "third_party")}
    write(tmp_path, {"lib/liboffset.so": "", "include/offset.h": ""})
    found = cli("deps", "install", "offset", cwd=project, env={"OFFSET_PREFIX": tmp_path})
    assert found.stdout == f"export OFFSET_HOME={tmp_path}/lib\n"


@pytest.mark.slow
def test_the_projects_gpu_kernel_compiles(project):
    (target,) = json.loads(cli("build", project, "--platform=cuda", "--json").stdout)["targets"]

    assert (target["status"], target["archs"]) == ("built", ["sm_80"])


def test_the_project_makes_a_wheel_that_runs(project, tmp_path):
    site = unpack(stored.build_wheel(project), tmp_path / "site")

    use("use_project.py", env=stored.environment(site) | bare_machine(tmp_path / "home"))


def test_the_wheel_runs_with_no_compiler(wheel, tmp_path):
    use("use_project.py", env=stored.environment(wheel) | bare_machine(tmp_path / "home"))


def test_the_plugin_runs_as_python_as_source_and_as_a_finished_library(plugin):
    use("use_plugin.py", env=stored.environment(plugin))


def test_the_plugins_platform_is_examined_and_built_for(plugin, project):
    def ask(*arguments):
        return json.loads(cli(*arguments, cwd=project, env=stored.environment(plugin)).stdout)

    report = ask("doctor", "--json")
    (chip,) = [each for each in report["platforms"] if each["name"] == "oldchip"]
    assert chip["usable"] and chip["devices"][0]["arch"] == "old1"
    assert "it is version 1.0" in [each["summary"] for each in report["findings"]]
    assert ask("env", "--platform=oldchip", "--format=json")["OLDCHIP_MODE"] == "fast"
    for status in ("built", "cached"):
        (target,) = ask("build", "--platform=oldchip", "--op=weigh", "--json")["targets"]
        assert (target["status"], target["archs"]) == (status, ["old1"])


def test_each_operator_gives_a_plugin_the_arguments_and_outputs_that_it_gave(tmp_path):
    record = released()

    assert breaks(record["plugins"], plugins.given(record["calls"], tmp_path)) == []
