import json
import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from opforge.deps import process
from opforge.deps.install import install
from opforge.deps.recipe import find_recipe
from opforge.errors import Error
from support import cli, run, write
from support.docs import blocks
from support.recipes import ALL_FLAGS, snapshot


def get(site, branch=None, prefix=None, say=lambda line: None):
    """What the command does, without starting a Python for it."""
    recipe = replace(find_recipe("rccl", {}), source=str(site.repository))
    return install(replace(recipe, branch=branch or recipe.branch), prefix, bool(branch), say)


def test_the_systems_copy_comes_first_unless_a_branch_is_named(site):
    site.system_copy(version=1)
    commit = site.commit("mine")
    assert site.install() == {
        "origin": "system",
        "library": f"{site.rocm}/lib/librccl.so",
        "commit": None,
        "env": {"RCCL_HOME": f"{site.rocm}/lib"},
    }
    assert not site.noted("builds")
    assert site.install("--custom-branch", "mine") == {
        "origin": "source",
        "library": f"{site.prefix}/lib/librccl.so",
        "commit": commit,
        "env": {"RCCL_HOME": f"{site.prefix}/lib"},
    }


@pytest.mark.parametrize(
    ("listed", "passed"),
    [
        (ALL_FLAGS, ALL_FLAGS.split()),
        ("--disable-colltrace --enable-mscclpp --disable-mscclpp-clip", ["--disable-colltrace"]),
    ],
)
def test_only_the_flags_that_help_lists_are_passed(site, listed, passed):
    site.commit(flags=listed)
    get(site)
    words = site.noted("arguments")
    assert words[:2] == ["--install", "--prefix"]
    assert words[3:] == ["--amdgpu_targets", "gfx942;gfx950", *passed]


def test_the_scripts_variables_are_kept(site, monkeypatch):
    site.commit()
    monkeypatch.delenv("ROCM_HOME")
    monkeypatch.setenv("ROCM_PATH", str(site.rocm))
    monkeypatch.setenv("AMDGPU_TARGETS", " gfx90a:xnack-, gfx942,")
    monkeypatch.setenv("CONDA_PREFIX", str(site.root / "conda"))
    assert get(site).library == site.prefix / "lib/librccl.so"
    assert "gfx90a:xnack-;gfx942" in site.noted("arguments")
    assert site.noted("homes") == [f"{site.rocm} {site.rocm}"]
    assert get(site, prefix=site.root / "named").library.is_relative_to(site.root / "named")
    monkeypatch.setenv("RCCL_INSTALL_PREFIX", "")
    assert get(site).library.is_relative_to(site.root / "conda")
    monkeypatch.delenv("CONDA_PREFIX")
    assert get(site).library.is_relative_to(site.root / "cache")


def test_the_new_repositorys_subfolder_is_found(site):
    site.commit(folder="projects/rccl")
    assert get(site).origin == "source"


@pytest.mark.parametrize(("folder", "ending"), [(".", "test -f ext/note"), ("projects/rccl", "")])
def test_submodules_under_the_built_folder_are_fetched(site, folder, ending):
    write(site.repository, {"note": ""})
    site.commit("inner")
    site.git("clone", "-q", ".", site.root / "inner")
    site.git("submodule", "add", "-q", site.root / "inner", "ext")
    site.commit(folder=folder, ending=ending)
    assert get(site).origin == "source"


def test_a_build_is_reused_until_its_commit_options_or_files_change(site, monkeypatch):
    first = site.commit()
    assert [get(site).origin, get(site).origin] == ["source", "cached"]
    record = json.loads((site.prefix / "share/opforge/deps/rccl.json").read_text())
    assert (record["commit"], record["options"]["branch"]) == (first, "rocm-7.0.0")

    monkeypatch.setenv("RCCL_HOME", str(site.prefix / "lib"))  # As the command told the user to.
    for change in (
        lambda: site.commit(version=2),
        lambda: monkeypatch.setenv("AMDGPU_TARGETS", "gfx90a"),
        (site.prefix / "include/rccl/rccl.h").unlink,
    ):
        change()
        assert [get(site).origin, get(site).origin] == ["source", "cached"]
    site.repository.rename(site.root / "offline")
    assert get(site).origin == "cached"
    assert len(site.noted("builds")) == 4


def test_a_tag_or_a_commit_serves_as_a_branch(site):
    first = site.commit()
    site.git("tag", "-am", "release", "v1")
    site.commit(version=2)
    for name in ("v1", first):
        built, again = get(site, name), get(site, name)
        assert (built.origin, built.commit, again.origin) == ("source", first, "cached")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("echo 'net.cc:3:1: error: no such thing'; seq 500; exit 2", "error: no such thing"),
        ("kill -KILL $$", "was killed by signal 9"),
        ("rm $prefix/lib/librccl*", "installed no librccl.so"),
    ],
)
def test_a_failed_build_shows_its_cause_and_changes_nothing(site, ending, cause):
    site.commit()
    get(site)
    before = snapshot(site.prefix)
    site.commit("broken", version=2, ending=ending)
    done = site.attempt("--custom-branch", "broken")
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
    assert snapshot(site.prefix) == before


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_command_stops_the_build_and_changes_nothing(site, number):
    site.commit(ending='sleep 100 & echo $! >"$NOTES/child"; wait')
    with subprocess.Popen(
        site.command_line(),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        wait_for(lambda: site.noted("child"))
        command.send_signal(number)
        message = command.communicate()[1]
    if number != signal.SIGKILL:
        assert command.returncode == 1
        assert f"stopped by {number.name}" in message
    wait_for(lambda: not running(site.noted("child")[0]))
    assert not site.prefix.exists()
    site.commit()
    assert get(site).origin == "source"
    assert not list(site.root.glob("cache/deps/*/scratch-*"))


def test_only_our_own_files_are_ever_removed(site):
    write(site.prefix, {"lib/librccl.so": "conda's", "lib/libother.so": "other"})
    site.commit(ending="touch $prefix/lib/dropped $prefix/lib/edited")
    said = []
    get(site, say=said.append)
    (kept,) = site.prefix.glob("share/opforge/deps/rccl-displaced-*")
    assert (kept / "lib/librccl.so").read_text() == "conda's"
    assert str(kept) in said[-1]

    (site.prefix / "lib/edited").write_text("mine")
    site.commit(version=2)
    get(site)
    names = {"edited", "libother.so", "librccl.so", "librccl.so.1", "rccl.pc"}
    assert set(os.listdir(site.prefix / "lib")) == names
    assert set(kept.parent.iterdir()) == {kept, kept.parent / "rccl.json"}


def test_a_move_that_fails_half_way_is_undone(site):
    site.commit()
    get(site)
    write(site.prefix, {"var": "a file where the build wants a folder", "lib/new": "theirs"})
    before = snapshot(site.prefix)
    site.commit(version=2, ending="mkdir $prefix/var; touch $prefix/var/log $prefix/lib/new")
    with pytest.raises(Error, match="which is as it was"):
        get(site)
    assert snapshot(site.prefix) == before


def test_an_interrupt_during_the_move_undoes_it(site, monkeypatch):
    site.commit()
    move = shutil.move

    def interrupted_move(source, target):
        signal.raise_signal(signal.SIGTERM)
        move(source, target)

    monkeypatch.setattr(shutil, "move", interrupted_move)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            get(site)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert not site.prefix.exists()


def test_odd_paths_stay_text_and_installed_files_name_the_real_prefix(site):
    site.commit()
    prefix = site.root / "it's $(touch made) here"
    done = site.attempt("--prefix", prefix, env={"OPFORGE_CACHE_DIR": site.root / "my cache"})
    shell = run("bash", "-c", done.stdout + 'printf %s "$RCCL_HOME"', cwd=site.root)
    assert shell.stdout == f"{prefix}/lib"
    assert (prefix / "lib/rccl.pc").read_text() == f"prefix={prefix}\n"
    assert (prefix / "lib/librccl.so").resolve() == prefix / "lib/librccl.so.1"
    assert not list(site.root.rglob("made"))


def test_two_installs_at_once_build_once(site):
    site.commit()
    commands = [subprocess.Popen(site.command_line("--json"), stdout=subprocess.PIPE) for _ in "ab"]
    origins = [json.loads(command.communicate()[0])["origin"] for command in commands]
    assert sorted(origins) == ["cached", "source"]


def test_a_long_step_shows_its_latest_line(site, monkeypatch):
    monkeypatch.setattr(process, "_PROGRESS_S", 0.02)
    site.commit(ending='echo "[ 42%] Building"; until [ -e "$NOTES/seen" ]; do sleep 0.02; done')

    def say(line):
        if line.endswith("[ 42%] Building"):
            (site.root / "seen").touch()

    assert get(site, say=say).origin == "source"


def test_a_users_own_repository_is_left_alone_inside_a_hook(site, monkeypatch):
    site.commit()
    before = snapshot(site.repository)
    monkeypatch.setenv("GIT_DIR", str(site.repository / ".git"))
    assert get(site).origin == "source"
    assert snapshot(site.repository) == before


def test_never_forbids_a_source_build_and_takes_an_earlier_one(site, monkeypatch):
    site.commit()
    assert "OPFORGE_BUILD=never" in site.attempt(env={"OPFORGE_BUILD": "never"}).stderr
    assert not site.noted("builds")
    get(site)
    monkeypatch.setenv("OPFORGE_BUILD", "never")
    assert get(site).origin == "cached"


def test_mistakes_are_refused_before_any_build(site):
    site.commit()
    with pytest.raises(Error, match="couldn't find remote ref absent"):
        get(site, "absent")
    with pytest.raises(Error, match="not a folder that this user can write to"):
        get(site, prefix=site.repository / "install.sh/below")
    for branch in ("--help-me", "", "a:b"):
        assert site.attempt(f"--custom-branch={branch}").returncode == 2
    assert not site.noted("builds")


def test_a_password_in_the_source_is_not_shown():
    assert process.without_credentials("at https://me:word@host/a@b") == "at https://host/a@b"


def test_nccl_is_built_with_its_own_make_targets(site):
    makefile = (
        "src.build:\n\tmkdir -p out/lib out/include\n\ttouch out/include/nccl.h\n"
        "\techo $(CUDA_HOME) $(NVCC_GENCODE) >out/lib/libnccl.so\n"
        "src.install:\n\tcp -r out/* $(PREFIX)\n"
    )
    (site.repository / "Makefile").write_text(makefile)
    site.commit("mine")
    env = {"CUDA_HOME": site.root, "NVCC_GENCODE": "sm_90", "NCCL_INSTALL_PREFIX": site.prefix}
    arguments = ("--source", "rccl", "--custom-branch", "mine")
    cli("deps", "install", "NCCL", *arguments, env=env, cwd=site.root)
    assert (site.prefix / "lib/libnccl.so").read_text() == f"{site.root} sm_90\n"


@pytest.mark.slow
def test_the_manuals_own_recipe_builds(site):
    write(
        site.repository / "native",
        {
            "tiler.c": "int tile(void) { return 1; }\n",
            "tiler.h": "int tile(void);\n",
            "CMakeLists.txt": """
                cmake_minimum_required(VERSION 3.16)
                project(tiler C)
                add_library(tiler SHARED tiler.c)
                install(TARGETS tiler)
                install(FILES tiler.h TYPE INCLUDE)
                """,
        },
    )
    site.commit("v1.2")
    site.repository.rename(site.root / "tiler")
    table = blocks("docs/dependencies.md", "toml")[-1]
    project = write(site.root / "mine", {"pyproject.toml": table, "mine/op/notes": ""})
    done = cli("deps", "install", "tiler", "--json", cwd=project / "mine/op")
    answer = json.loads(done.stdout)
    assert answer["origin"] == "source"
    assert Path(answer["env"]["TILER_HOME"], "libtiler.so").read_bytes().startswith(b"\x7fELF")


def test_a_project_without_operators_can_have_recipes(site):
    home = write(site.root / "bare", {"lib/libtiler.so": "", "below/file": ""})
    recipe = f'[tool.opforge.deps.tiler]\nlibrary = "libtiler.so"\nsearch = "{home}"\n'
    write(home, {"pyproject.toml": recipe})
    done = cli("deps", "install", "tiler", cwd=home / "below")
    assert done.stdout == f"export TILER_HOME={home}/lib\n"
