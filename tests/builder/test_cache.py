"""What the cache key covers, and what the cache survives."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import opforge
from support import cli, edit, write
from support.building import (
    KERNEL,
    answer,
    answering,
    build,
    configure,
    scaled,
    use_factor,
    wrapper,
)


def test_an_unchanged_project_is_cached_even_after_a_touch(scaffold):
    first = build(scaffold)
    (scaffold / KERNEL).touch()
    second = build(scaffold)

    assert (first.status, second.status, second.path) == ("built", "cached", first.path)


def test_an_edited_header_runs_after_loading_again_in_the_same_process(scaffold):
    header = scaffold / "src/myops/a folder/$factor #1.h"
    write(header.parent, {header.name: "#define FACTOR 2"})
    use_factor(scaffold, '#include "../a folder/$factor #1.h"')
    assert scaled(scaffold) == 2

    before = header.stat()
    header.write_text("#define FACTOR 3")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))  # As rsync -t would leave it.

    assert scaled(scaffold) == 3


def test_an_edited_contract_applies_after_loading_again(scaffold):
    assert scaled(scaffold) == 1
    edit(scaffold / "src/myops/scale_add/op.py", "alpha: float = 1.0", "alpha: float = 7.0")

    assert scaled(scaffold) == 7


def test_system_headers_and_shadowing_ones_count(scaffold, tmp_path, monkeypatch):
    write(tmp_path, {"system/factor.h": "#define FACTOR 2"})
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(tmp_path / "system"))
    answering(scaffold, '#include "factor.h"', "FACTOR")
    assert answer(scaffold) == 2

    write(tmp_path, {"system/factor.h": "#define FACTOR 3"})
    assert answer(scaffold) == 3

    write(scaffold, {"include/factor.h": "#define FACTOR 4"})
    configure(scaffold, include=["include"])
    assert answer(scaffold) == 4

    write(scaffold, {"src/myops/scale_add/factor.h": "#define FACTOR 5"})
    assert answer(scaffold) == 5


def test_flags_count(scaffold):
    answering(scaffold, "", "FACTOR")
    for factor in (2, 3):
        write(scaffold, {"src/myops/scale_add/build.toml": f'cpu.flags = ["-DFACTOR={factor}"]'})
        assert answer(scaffold) == factor


def test_the_compiler_counts(scaffold, tmp_path, monkeypatch):
    answering(scaffold, "", "FACTOR")
    for factor in (2, 30):
        monkeypatch.setenv("CXX", str(wrapper(tmp_path, f'exec c++ -DFACTOR={factor} "$@"')))
        assert answer(scaffold) == factor


def test_a_source_edited_during_its_build_is_built_again(scaffold, tmp_path, monkeypatch):
    header = write(scaffold, {"src/myops/factor.h": "#define FACTOR 2"}) / "src/myops/factor.h"
    answering(scaffold, '#include "../factor.h"', "FACTOR")
    script = f"""
        c++ "$@" || exit
        case "$*" in *-MD*) grep -q 3 {header} || echo '#define FACTOR 3' > {header};; esac
    """
    monkeypatch.setenv("CXX", str(wrapper(tmp_path, script)))
    monkeypatch.setenv("CCACHE_DISABLE", "1")

    assert answer(scaffold) == 3


@pytest.mark.parametrize("victim", ["library", "record"])
def test_a_truncated_file_is_rebuilt_and_never_loaded(scaffold, victim):
    library = build(scaffold).path
    damaged = library if victim == "library" else library.with_name("record.json")
    os.truncate(damaged, damaged.stat().st_size // 3)  # Loading that much ends in SIGBUS.

    assert scaled(scaffold) == 1
    assert build(scaffold).status == "cached"


def _start_build(project):
    command = [sys.executable, "-m", "opforge", "build", project, "--platform", "cpu", "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


def test_a_build_killed_midway_leaves_nothing_in_the_way(scaffold, cache, tmp_path, monkeypatch):
    reached = tmp_path / "reached"
    answering(scaffold, answer="1")
    script = f"""
        c++ "$@" || exit
        case "$*" in *-shared*) ;; *) exit;; esac
        [ -e {reached} ] || {{ : > kernel.so; : > {reached}; sleep 600; }}
    """
    monkeypatch.setenv("CXX", str(wrapper(tmp_path, script)))
    with _start_build(scaffold) as builder:
        while not reached.exists():
            assert builder.poll() is None
            time.sleep(0.02)
        os.killpg(builder.pid, signal.SIGKILL)

    assert build(scaffold).status == "built"
    assert answer(scaffold) == 1
    assert list(cache.rglob("scratch-*")) == []


def test_six_builders_at_once_compile_once(scaffold):
    answering(scaffold, answer="1")
    builders = [_start_build(scaffold) for _ in range(6)]
    targets = [json.loads(builder.communicate()[0])["targets"][0] for builder in builders]

    assert sorted(target["status"] for target in targets) == ["built"] + ["cached"] * 5
    assert len({target["path"] for target in targets}) == 1
    assert answer(scaffold) == 1


def test_a_cache_that_cannot_be_written_names_the_setting(scaffold, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE_DIR", "/proc/opforge")  # Refuses root too.

    with pytest.raises(
        opforge.Error, match=r"(?s)/proc/opforge is not writable.*OPFORGE_CACHE_DIR"
    ):
        opforge.load(scaffold).scale_add(torch.ones(1), torch.ones(1))


@pytest.mark.parametrize("room_bytes", [100, 6000])
def test_a_full_cache_is_reported_and_recovers(scaffold, room_bytes):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, room_bytes))

    env = {"CCACHE_DISABLE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    failed = cli(
        "build", scaffold, "--platform", "cpu", env=env, preexec_fn=limit_file_size, check=False
    )

    assert failed.returncode == 1
    assert "is full" in failed.stderr and "OPFORGE_CACHE_DIR" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert scaled(scaffold) == 1


def test_a_read_only_source_tree_builds_and_is_left_as_it_was(scaffold):
    def snapshot():
        return {path: path.stat().st_ctime_ns for path in [scaffold, *scaffold.rglob("*")]}

    subprocess.run(["chmod", "-R", "a-w", scaffold], check=True)
    before = snapshot()  # Root may write anyway, so look for any change at all.
    ops = opforge.load(scaffold)
    ops.scale_add(torch.ones(1), torch.ones(1))
    with opforge.policy(prefer="reference"):
        ops.scale_add(torch.ones(1), torch.ones(1))

    assert snapshot() == before
    subprocess.run(["chmod", "-R", "u+w", scaffold], check=True)


@pytest.mark.slow
def test_ccache_serves_a_second_checkout(scaffold, tmp_path, monkeypatch):
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    copy = Path(shutil.copytree(scaffold, tmp_path / "copy"))
    assert build(scaffold).status == build(copy).status == "built"

    report = subprocess.run(["ccache", "--print-stats"], capture_output=True, text=True).stdout
    counts = {name: int(count) for name, count in map(str.split, report.splitlines())}
    assert counts["preprocessed_cache_hit"] == 1

    monkeypatch.setenv("CCACHE_DIR", "/proc/ccache")
    edit(copy / KERNEL, "32768", "16384")
    assert build(copy).status == "built"
