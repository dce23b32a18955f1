"""Follows docs/tutorial.md as a reader would."""

import os

from support import run, write
from support.docs import fences


def follow_tutorial(bin_dir, workdir):
    """Save each block that names a file, run each `sh` block, and look for each `text` block."""
    env = {"PATH": f"{bin_dir}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    output, checked = "", 0
    for (language, *name), body in fences("docs/tutorial.md"):
        if name:
            write(workdir, {name[0]: body})
        elif language == "sh":
            output = run("bash", "-euc", body, cwd=workdir, env=env).stdout
        else:
            assert body in output, output
            checked += 1
    assert checked >= 2
