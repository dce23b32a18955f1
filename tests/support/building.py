"""Edits and builds the scaffold."""

import ctypes
import json
import os
import select
import shlex
import signal
import subprocess
import textwrap

import pytest

import opforge
from opforge import platforms
from opforge.build.project import build_project
from opforge.errors import Unavailable
from opforge.project.model import open_project
from support import edit, run

KERNEL = "src/myops/scale_add/cpu.cc"


def _has_nvcc():
    """Wherever opforge looks for it. One from NVIDIA's wheels is not on PATH."""
    try:
        platforms.get("cuda").toolchain()
    except Unavailable:
        return False
    return True


needs_nvcc = pytest.mark.skipif(not _has_nvcc(), reason="needs nvcc")


def build(project, platform="cpu", archs=()):
    (outcome,) = build_project(open_project(project), [platform], archs)
    assert outcome.status != "failed", outcome.reason
    return outcome


def scaled(project):
    """What the CPU kernel, freshly loaded, makes of x = 1 and y = 0."""
    import torch

    with opforge.policy(prefer="vendor.cpu", strict=True):
        return opforge.load(project).scale_add(torch.ones(1), torch.zeros(1)).item()


def use_factor(project, prelude):
    """Make the CPU kernel multiply by FACTOR, which the prelude or a flag defines."""
    edit(project / KERNEL, "template <typename T>", f"{prelude}\ntemplate <typename T>")
    edit(project / KERNEL, "= args.alpha;", "= args.alpha * FACTOR;")


def configure(project, **settings):
    lines = [f"{key.replace('_', '-')} = {json.dumps(value)}" for key, value in settings.items()]
    with (project / "pyproject.toml").open("a") as file:
        print("\n[tool.opforge.build]", *lines, sep="\n", file=file)


def wrapper(folder, script):
    """A shell script to stand as CXX."""
    path = folder / "my compiler"
    path.write_text("#!/bin/sh\n" + textwrap.dedent(script))
    path.chmod(0o755)
    return path


def answering(project, prelude="", answer="ANSWER", source=KERNEL):
    """Replace the kernel with one that only gives a number, and builds in a blink."""
    export = 'extern "C" __attribute__((visibility("default")))'
    (project / source).write_text(
        f"{textwrap.dedent(prelude)}\n{export} long opforge_kernel() {{ return {answer}; }}\n"
    )
    return project


def answer(project):
    """What the kernel of `answering` gives, once it is up to date."""
    return ctypes.CDLL(build(project).path).opforge_kernel()


def native(path, code, *flags):
    """Compile an object, an archive or a shared library, and put it in place by renaming."""
    path.parent.mkdir(parents=True, exist_ok=True)
    made = path.with_name("made.o")
    kind = "-c" if path.suffix in (".o", ".a") else "-shared"
    run("c++", kind, "-fPIC", "-xc++", "-", "-xnone", *flags, "-o", made, input=code)
    if path.suffix == ".a":
        run("ar", "rcs", path, made)
    else:
        made.replace(path)
    return path


def stops_its_compilers(command, cwd, folder, ending, deaf=True):
    """Signal a build, and nothing else, while its compiler waits for a child.

    Both hold a pipe open, so it reaches its end only when both have gone. If they are `deaf`,
    only SIGKILL ends them.
    """
    os.mkfifo(pipe := folder / "alive")
    script = f"""
        case "$*" in *" -c "*|*module.cc*) ;; *) exec c++ "$@";; esac
        exec > {pipe}; {"trap '' TERM HUP INT;" * deaf} sleep 60 & echo started; wait
    """
    env = {
        **os.environ,
        "CXX": shlex.quote(str(wrapper(folder, script))),
        "MAX_JOBS": "1",
        "CCACHE_DISABLE": "1",
    }

    def heed_signals():  # A runner started in the background may ignore these.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    with (
        open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as alive,
        subprocess.Popen(command, cwd=cwd, env=env, preexec_fn=heed_signals) as builder,
    ):
        assert select.select([alive], [], [], 120)[0] and alive.read() == b"started\n"
        builder.send_signal(ending)
        assert builder.wait(30) != 0
        assert select.select([alive], [], [], 20)[0] and alive.read() == b""
