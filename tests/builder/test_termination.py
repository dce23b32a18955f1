"""A build that is ended takes its compilers with it."""

import shutil
import signal
import sys

import pytest

from support import REPOSITORY, edit, write
from support.building import configure, stops_its_compilers

FIRST_USE = """
from opforge import platforms
from opforge.project.model import open_project
from opforge.runtime.libraries import find_library
find_library(open_project(".").operator("scale_add"), platforms.get("cpu"), None)
"""
OWN_WHEEL = f"""
import pathlib, runpy
compile_caller = runpy.run_path("{REPOSITORY}/hatch_build.py")["compile_caller"]
compile_caller(pathlib.Path("{REPOSITORY}/src"), pathlib.Path("caller.so").absolute())
"""
WAYS = {
    "command": ["-m", "opforge", "build", "--platform=cpu"],
    "first use": ["-c", FIRST_USE],
    "wheel": [
        "-c",
        "from opforge.packaging.backend import *; build_wheel('.', {'platforms': 'cpu'})",
    ],
    "opforge's wheel": ["-c", OWN_WHEEL],
}
SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL)


@pytest.mark.parametrize(
    ("way", "ending"),
    [
        *(("command", ending) for ending in SIGNALS),
        *((way, ending) for way in list(WAYS)[1:] for ending in (signal.SIGTERM, signal.SIGINT)),
    ],
)
def test_a_terminated_build_stops_its_compilers(scaffold, tmp_path, way, ending):
    waiting = shutil.copytree(scaffold / "src/myops/scale_add", scaffold / "src/myops/waiting")
    edit(waiting / "op.py", "scale_add", "waiting")
    if way == "command":  # Its compilers are then started from a pool inside a pool.
        write(scaffold / "src/myops", {"part.cc": ""})
        configure(scaffold, sources=["src/myops/part.cc"])
    stops_its_compilers([sys.executable, *WAYS[way]], scaffold, tmp_path, ending)
