import json
import os
import shlex
import shutil
import sys

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from opforge import platforms
from opforge.cli.app import make_app
from opforge.errors import Error
from support import cli, run, write
from support.docs import blocks

PAGE = "docs/environment.md"
MICROMAMBA = shutil.which("micromamba")


@pytest.fixture(autouse=True)
def project(machine, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def configure(project, platform, lines):
    (project / "pyproject.toml").write_text(f"[tool.opforge.env.{platform}]\n{lines}\n")


def printed(platform, *arguments, form="json"):
    arguments = ["env", "--platform", platform, "--format", form, *map(str, arguments)]
    done = CliRunner().invoke(make_app("env"), arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return os.fsdecode(done.stdout_bytes)


def env(platform, *arguments):
    return json.loads(printed(platform, *arguments))


def apply(monkeypatch, variables):
    for name, value in variables.items():
        if value is None:
            monkeypatch.delenv(name, raising=False)
        else:
            monkeypatch.setenv(name, value)
    return dict(os.environ)


def read_github(text):
    """As the runner reads $GITHUB_ENV."""
    variables, lines = {}, iter(text.split("\n")[:-1])
    for line in lines:
        if "=" in line.partition("<<")[0]:
            name, _, variables[line.partition("=")[0]] = line.partition("=")
        else:
            name, _, end = line.partition("<<")
            variables[name] = "\n".join(iter(lines.__next__, end))
    return variables


def test_kunlunxins_folders_where_they_exist(machine, monkeypatch):
    home = write(machine.root / "xpu", {"lib/libxpurt.so": ""})
    monkeypatch.setenv("XPU_HOME", str(home))
    assert env("kunlunxin") == {"XPU_HOME": str(home), "LD_LIBRARY_PATH": f"{home}/lib"}

    fixed = write(machine.root / "opt/kunlunxin/lib", {"libbkcl.so": ""})
    monkeypatch.setenv("LD_LIBRARY_PATH", "/mine:")
    assert env("kunlunxin")["LD_LIBRARY_PATH"] == f"{home}/lib:{fixed}:/mine"


@pytest.mark.parametrize("name", list(platforms.known())[1:])
def test_applying_twice_changes_nothing(name, machine, monkeypatch):
    home = machine.cuda() if name == "cuda" else machine.sdk(name)
    monkeypatch.setenv("LD_LIBRARY_PATH", "")

    first = env(name)
    once = apply(monkeypatch, first)

    assert first[platforms.get(name).home_variables[0]] == str(home)
    assert all(entry.startswith(str(home)) for entry in first["LD_LIBRARY_PATH"].split(":"))
    assert env(name) == first
    assert apply(monkeypatch, env(name)) == once


def test_defaults_yield_to_what_is_set(project, monkeypatch):
    configure(
        project, "cpu", 'A = "ours"\nB = "ours"\nC = "ours"\nN = 0\n[tool.opforge.env.musa]\nM = 1'
    )
    monkeypatch.setenv("B", "theirs")
    monkeypatch.setenv("C", "")

    assert env("cpu") == {"A": "ours", "B": "theirs", "C": "", "N": "0"}


def test_a_default_can_say_where_the_sdk_is_and_a_list_extends_a_path(
    project, machine, monkeypatch
):
    home = machine.sdk("musa", "elsewhere")
    write(project, {"vendor/lib/libmine.so": "", "deep/down/file": ""})
    configure(project, "musa", f'MUSA_HOME = "{home}"\nLD_LIBRARY_PATH = ["vendor/lib", "absent"]')
    monkeypatch.chdir(project / "deep/down")

    assert env("musa")["LD_LIBRARY_PATH"] == f"{project}/vendor/lib:{home}/lib"


@pytest.mark.parametrize("written", ["../sdk", "~/sdk"])
def test_an_sdk_named_by_a_default_is_exported_whole(written, project, monkeypatch):
    home = write(project.parent / "sdk", {"lib/libmusart.so": ""})
    configure(project, "musa", f'MUSA_HOME = "{written}"')
    monkeypatch.setenv("HOME", str(project.parent))
    monkeypatch.chdir(write(project / "below", {"file": ""}))

    assert env("musa")["MUSA_HOME"] == str(home)


def test_a_list_keeps_its_files_and_warns_of_what_it_leaves_out(project):
    write(project, {"mine.zip": ""})
    configure(project, "cpu", 'PLUGINS = ["mine.zip", "$HOME/lib"]\nARCHS = ["9.0"]')

    done = CliRunner().invoke(make_app("env"), ["env", "--platform", "cpu"])

    assert done.stdout == f"export PLUGINS={project}/mine.zip\n"
    assert "left out of PLUGINS; variables are not filled in" in done.stderr
    assert f"{project}/9.0 does not exist, so it is left out of ARCHS" in done.stderr


def test_a_distributions_sdk_does_not_put_usr_bin_in_front(monkeypatch):
    monkeypatch.setenv("ROCM_PATH", "/usr")

    assert env("rocm") == {"ROCM_HOME": "/usr", "ROCM_PATH": "/usr"}


def test_a_vendors_script_is_taken_in_once(machine, project, monkeypatch):
    machine.sdk("ascend")
    script = r"""
        echo "Welcome; export LEAK=1"
        [ $# = 0 ] || return 1
        export TOOLS=${BASH_SOURCE[0]%/*}/tools
        export LD_LIBRARY_PATH=$TOOLS/lib:$LD_LIBRARY_PATH
        export PYTHONPATH=$PYTHONPATH:$TOOLS/python
        [[ $PATH = *$TOOLS* ]] || export PATH=$TOOLS/bin:$PATH
        export CFLAGS="$CFLAGS -g" LINES_OF_TEXT=$'one\ntwo' QUERY_XPATH=a::b
        unset STALE
        helper() { :; }; export -f helper
        trap 'echo LEAK=1' EXIT
        cd /
    """
    path = write(project / "it's $(here)", {"set_env.sh": script}) / "set_env.sh"
    monkeypatch.setenv("STALE", "1")
    monkeypatch.setenv("BASH_ENV", str(write(project, {"rc": "echo LEAK=1"}) / "rc"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("CFLAGS", raising=False)

    first = env("ascend", "--source", path)

    assert first["TOOLS"] == f"{path.parent}/tools"
    assert (first["STALE"], first["LINES_OF_TEXT"], first["QUERY_XPATH"]) == (
        None,
        "one\ntwo",
        "a::b",
    )
    assert not {"LEAK", "PWD", "OLDPWD", "SHLVL", "_", "HOME"} & set(first)
    for name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH"):
        assert first["TOOLS"] in first[name]
        assert "" not in first[name].split(":")
    assert "unset STALE\n" in printed("ascend", "--source", path, form="sh")
    once = apply(monkeypatch, first)
    assert apply(monkeypatch, env("ascend", "--source", path)) == once


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (b"echo no driver >&2; return 3\n", "status 3: no driver"),
        (b"export A=1; exit 0\n", "return in place of exit"),
        (b"export A=1\r\n", "dos2unix"),
        (None, "No such file"),
    ],
)
def test_a_script_that_cannot_be_taken_in(script, expected, project):
    if script:
        (project / "set_env.sh").write_bytes(script)

    with pytest.raises(Error, match=expected):
        env("cpu", "--source", "set_env.sh")


def install_conda(root):
    script = f"""
        conda() {{
          [ -d "{root}/envs/$2" ] || {{ echo "Could not find environment: $2" >&2; return 1; }}
          export CONDA_DEFAULT_ENV=$2 CONDA_PREFIX={root}/envs/$2 CONDA_SHLVL=$((CONDA_SHLVL + 1))
          export PATH=$CONDA_PREFIX/bin:$PATH
        }}
    """
    write(root, {"etc/profile.d/conda.sh": script, "envs/xpu/bin/python": ""})
    return root / "envs/xpu"


def test_a_conda_environment_by_name(machine, monkeypatch):
    with pytest.raises(Error, match="no conda"):
        env("cpu", "--conda", "xpu")
    prefix = install_conda(machine.root / "opt/conda")
    with pytest.raises(Error, match=r"Could not find environment: \$\(id\)"):
        env("cpu", "--conda", "$(id)")

    once = apply(monkeypatch, env("cpu", "--conda", "xpu"))

    assert once["PATH"] == f"{prefix}/bin:{machine.bin}"
    assert apply(monkeypatch, env("cpu", "--conda", "xpu")) == once


@pytest.mark.slow
def test_a_real_environment_with_an_activation_script(machine, monkeypatch):
    (machine.bin / "micromamba").symlink_to(MICROMAMBA)
    monkeypatch.setenv("MAMBA_ROOT_PREFIX", str(machine.root / "mamba"))
    run("micromamba", "create", "-q", "-y", "--offline", "-n", "xpu")
    prefix = write(
        machine.root / "mamba/envs/xpu", {"etc/conda/activate.d/a.sh": "export HOOK=ran"}
    )

    once = apply(monkeypatch, env("cpu", "--conda", "xpu"))

    assert (once["CONDA_PREFIX"], once["HOOK"]) == (str(prefix), "ran")
    assert once["PATH"].startswith(f"{prefix}/bin:")
    for spelling in ("xpu", f"{prefix}/"):
        assert apply(monkeypatch, env("cpu", "--conda", spelling)) == once
    with pytest.raises(Error, match="cannot activate"):
        env("cpu", "--conda", "absent")


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from([*"'\"`\\$ =\n\r\t\x1b;é", "$(id)", "END", "<<"])).map("".join))
@example('it\'s "$(touch pwned)" `touch pwned`\nEND\nEND___\nINJECTED=1\n')
def test_values_stay_text_in_every_format(project, value):
    configure(project, "cpu", f"VALUE = {json.dumps(value)}")
    (project / "set.sh").write_bytes(printed("cpu", form="sh").encode())

    run("/bin/sh", "-c", '. ./set.sh; printf %s "$VALUE" >got')

    assert (project / "got").read_bytes().decode() == value
    assert read_github(printed("cpu", form="github")) == {"VALUE": value}
    assert env("cpu") == {"VALUE": value}
    assert not (project / "pwned").exists()


@pytest.mark.parametrize(
    ("platform", "lines", "expected"),
    [
        ("kunlun", "A = 1", "did you mean 'kunlunxin'"),
        ("cpu", '"A; id" = 1', "cannot be a variable's name"),
        ("cpu", "A = true", "put it in quotes"),
        ("cpu", "A = 12.10", "put it in quotes"),
        ("cpu", r'A = "\u0000"', "without NUL"),
        ("cpu", 'PATH = ["a:b"]', "one folder in each string"),
        ("cpu", "[tool.opforge.env]\nA = 1", "names no platform"),
    ],
)
def test_a_wrong_table_is_refused(platform, lines, expected, project):
    configure(project, platform, lines)

    with pytest.raises(Error, match=expected):
        env("cpu")


def test_an_absent_sdk_is_a_warning_and_a_wrong_setting_an_error(project):
    configure(project, "metax", "A = 1")

    absent = cli("env", "--platform", "metax")
    wrong = cli("env", "--platform", "metax", env={"MACA_PATH": "/no/such/folder"}, check=False)

    assert (absent.stdout, "no MACA SDK" in absent.stderr) == ("export A=1\n", True)
    assert (wrong.returncode, wrong.stdout) == (1, "")
    assert "MACA_PATH is /no/such/folder" in wrong.stderr


def test_the_manuals_first_examples(project, machine):
    machine.program("opforge", f'exec {shlex.quote(sys.executable)} -m opforge "$@"')
    (project / "pyproject.toml").write_text(blocks(PAGE, "toml")[0])
    first = blocks(PAGE, "bash")[0] + blocks("docs/platforms.md", "bash")[0]

    done = run("bash", "-ec", first)

    assert (done.stdout.count("usable"), done.stderr) == (2, "")
    assert env("cuda")["NCCL_DEBUG"] == "WARN"


def test_the_manuals_kunlunxin_set_up(project, machine, monkeypatch):
    """pip and verify need the network and the device, so they only record that they were asked."""
    (table,) = (block for block in blocks(PAGE, "toml") if "kunlunxin" in block)
    (commands,) = (block for block in blocks(PAGE, "bash") if "GITHUB_ENV" in block)
    (project / "pyproject.toml").write_text(table)
    prefix = install_conda(machine.root / "home/miniconda")
    home = machine.sdk("kunlunxin", "xpu")
    machine.printing("xpu-smi", "XPU 0: P800 OAM\n")
    machine.program(prefix / "bin/python", 'echo "$PLATFORM: python $*" >>asked')
    real = f'exec {shlex.quote(sys.executable)} -m opforge "$@"'
    machine.program("opforge", f'[ "$1" = verify ] || {real}\necho "$PLATFORM: $*" >>asked')
    given = {"XPU_HOME": home, "GITHUB_ENV": project / "github.env", "CONDA_ENV": "xpu"}

    run("bash", "-ec", commands, env={**given, "NVTE_FLASH_ATTN": "1"})

    saved = read_github((project / "github.env").read_text())
    assert (saved["PLATFORM"], saved["NVTE_FLASH_ATTN"]) == ("kunlunxin", "1")
    assert saved["LD_LIBRARY_PATH"] == f"{home}/so"
    assert saved["PATH"].startswith(f"{prefix}/bin:")
    asked = (project / "asked").read_text().splitlines()
    assert [line.split()[:2] for line in asked] == [["kunlunxin:", w] for w in ("python", "verify")]
