"""Follows a page of the manual as a reader would."""

import os

from support import run, write
from support.docs import fences


def follow_tutorial(bin_dir, workdir, page="docs/tutorial.md", has=()):
    """Save each block that names a file, run each `sh` block, and look for each `text` block.

    A word after `sh` is something that the block needs, such as `nvcc`. Gives the last output.
    """
    env = {"PATH": f"{bin_dir}{os.pathsep}{os.environ['PATH']}"}
    env |= {} if "gpu" in has else {"CUDA_VISIBLE_DEVICES": ""}
    output, checked = "", 0
    for (language, *words), body in fences(page):
        if language == "sh":
            if set(words) <= set(has):
                output = run("bash", "-euc", body, cwd=workdir, env=env).stdout
        elif words:
            write(workdir, {words[0]: body})
        else:
            assert body.rstrip("\n") in output, output
            checked += 1
    assert checked >= 2
    return output
