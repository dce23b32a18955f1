"""Builds, unpacks and runs wheels."""

import contextlib
import json
import os
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from opforge.packaging import backend
from support import REPOSITORY, TOOLS, run

HOUSE = TOOLS / "packaging/house"
OFFLINE = {
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_NO_INDEX": "1",
    "PIP_FIND_LINKS": HOUSE,
    "PIP_NO_CACHE_DIR": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "UV_OFFLINE": "1",
    "UV_FIND_LINKS": HOUSE,
    "UV_NO_CONFIG": "1",
    "PYTHONPATH": None,
    "PYTHONDONTWRITEBYTECODE": None,  # Or pip is compiled afresh for each command.
}
"""With these, no installer can ask an index for anything."""


@contextlib.contextmanager
def inside(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield


def build_wheel(project, out=None, **settings):
    """Call the back end as an installer would, but in this process."""
    out = out or project / "dist"
    with inside(project):
        return out / backend.build_wheel(str(out), settings)


def names(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return archive.namelist()


def manifest_of(wheel):
    (name,) = [name for name in names(wheel) if name.endswith("_opforge/manifest.json")]
    with zipfile.ZipFile(wheel) as archive:
        return json.loads(archive.read(name))


def unpack(wheel, site):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


@contextlib.contextmanager
def edited_manifest(package):
    path = package / "_opforge/manifest.json"
    document = json.loads(path.read_text())
    yield document
    path.write_text(json.dumps(document))


def bare_machine(home):
    """An environment with no program on PATH, and a home folder that is empty and read-only."""
    home.mkdir(mode=0o555)
    unset = ("CXX", "OPFORGE_CACHE_DIR", "XDG_CACHE_HOME", "CCACHE_DIR")
    return {**dict.fromkeys(unset), "PATH": home, "HOME": home, "CUDA_HOME": home}


def tool(name):
    path = TOOLS / "packaging/venv/bin" / name
    assert path.exists(), "run .ci/install/wheels.sh"
    return path


def copy_of_repository(target):
    """A git repository of the working tree as it is now."""
    listed = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=REPOSITORY).stdout
    for name in listed.split("\0"):
        if (REPOSITORY / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, target / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *command, cwd=target)
    return target


def pip(venv, *arguments, env=None, **options):
    command = (sys.executable, "-m", "pip", "--python", venv / "bin/python", *arguments)
    return run(*command, env={**OFFLINE, **(env or {})}, **options)


def new_venv(path, *requirements):
    assert HOUSE.is_dir(), "run .ci/install/wheels.sh"
    run(sys.executable, "-m", "venv", "--without-pip", path)
    if requirements:
        pip(path, "install", "--no-compile", *requirements)
    return path


def lend_torch(venv):
    """Let a venv import our packages, after its own. Our editable opforge does not follow,
    because Python reads no .pth file in a folder that a .pth file names."""
    (site,) = Path(venv).glob("lib/python*/site-packages")
    (site / "torch.pth").write_text(sysconfig.get_path("purelib") + "\n")
