"""Runs programs under the real MindSpores that .ci/install/mindspore.sh installs."""

import os
import textwrap

from support import REPOSITORY, TOOLS, run

VENV = TOOLS / "mindspore-2.10.0"
VERSIONS = ("2.10.0", "2.9.0")


def root(version):
    """The folder of the mindspore package."""
    folders = list((TOOLS / f"mindspore-{version}").glob("lib/*/site-packages/mindspore"))
    folder = folders[0] if folders else TOOLS / f"mindspore-{version}/mindspore"
    assert folder.is_dir(), "run .ci/install/mindspore.sh"
    return folder


def under_mindspore(*arguments, cwd, version="2.10.0", path=(), env=None, **options):
    """Run the Python that has MindSpore and no torch. MindSpore leaves dumps in `cwd`."""
    folders = [*path, REPOSITORY / "src", root(version).parent]
    env = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "MINDSPORE_ROOT": None, **(env or {})}
    return run(VENV / "bin/python", *arguments, cwd=cwd, env=env, **options)


def script(folder, code, *arguments, **options):
    """From a file, because MindSpore compiles only functions whose source it can read."""
    (folder / "script.py").write_text(textwrap.dedent(code))
    return under_mindspore("script.py", *arguments, cwd=folder, **options)


def checks(*arguments, **options):
    """Run files of tests/mindspore/inside. They share a process, since the import is slow."""
    inside = REPOSITORY / "tests/mindspore/inside"
    flags = ("-c", os.devnull, "--rootdir", inside, "--noconftest", "-p", "no:cacheprovider")
    quiet = ("-q", "--tb=short", "--show-capture=no")
    chosen = (inside / each if each.endswith(".py") else each for each in arguments)
    under_mindspore(VENV / "bin/pytest", *flags, *quiet, *chosen, **options)
