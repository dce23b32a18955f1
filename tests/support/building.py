"""Edits and builds the scaffold."""

import json
import textwrap

import opforge
from opforge.build.builder import Builder
from opforge.build.project import open_project
from support import edit

KERNEL = "src/myops/scale_add/cpu.cc"


def build(project, platform="cpu", archs=()):
    (outcome,) = Builder().build_project(open_project(project), [platform], archs)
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
