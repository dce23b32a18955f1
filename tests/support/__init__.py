"""Helpers that tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
PROBE = REPOSITORY / "tests/projects/probe"
TOOLS = REPOSITORY / ".tools"
"""Where the scripts in .ci/install put what slow tests need."""


def run(*command, env=None, check=True, **options):
    """Run a program. `env` adds to the environment, and a value of None removes a variable."""
    merged = {**os.environ, **(env or {})}
    done = subprocess.run(
        [str(word) for word in command],
        env={name: str(value) for name, value in merged.items() if value is not None},
        capture_output=True,
        text=True,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def cli(*arguments, **options):
    return run(sys.executable, "-m", "opforge", *arguments, **options)


def python(code, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)


def write(root, files):
    """Write {relative path: text} under a folder, each text less its common indent."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text).lstrip("\n"))
    return root


def edit(path, old, new):
    text = path.read_text()
    assert old in text, f"{old!r} is not in {path}"
    path.write_text(text.replace(old, new))


def ran(calls):
    """A trace as a list of "op impl"."""
    return [f"{call.op} {call.impl}" for call in calls]
