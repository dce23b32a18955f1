"""The JAX that .ci/install/jax.sh installs, and the operators that JAX and NumPy are tried on."""

import os
import shutil

from support import REPOSITORY, TOOLS, run, write
from support.docs import fences

VENV = TOOLS / "jax"
BORROWED = {
    "tests/projects/probe/src/probe": ["checked_sqrt", "positives", "reduce_rows", "step"],
    "tests/mindspore/project/src/extras": [
        "affine",
        "aligned_copy",
        "polynomial",
        "scaled_positives",
    ],
}


def under_jax(*arguments, path=(), env=None, **options):
    """Run the Python that has JAX and no torch."""
    assert VENV.is_dir(), "run .ci/install/jax.sh"
    folders = os.pathsep.join(map(str, [*path, REPOSITORY / "src"]))
    env = {"PYTHONPATH": folders, **(env or {})}
    return run(VENV / "bin/python", *arguments, env=env, **options)


def write_kinds(root):
    """A project with every kind of argument and result: docs/arguments.md's, and some more."""
    page = {info[1]: text for info, text in fences("docs/arguments.md") if info[1:]}
    settings = '[project]\nname = "myops"\nversion = "0"\n[tool.opforge]\n'
    write(root, {"pyproject.toml": settings, "src/myops/__init__.py": "", **page})
    for package, names in BORROWED.items():
        for name in names:
            shutil.copytree(REPOSITORY / package / name, root / "src/myops" / name)
    return root
