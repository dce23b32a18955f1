import ctypes
import re
import shutil
from pathlib import Path

import pytest

from opforge.build.project import build_project
from opforge.build.recipe import INCLUDE
from opforge.project.model import LIBRARY_ROOT
from support import run, write
from support.sdks import Machine

SOURCES = Path(__file__).parent / "cann"


class Cann:
    """The stand-in, installed on a machine made of files and loaded into this process."""

    def __init__(self, root):
        self.root = root
        with pytest.MonkeyPatch.context() as monkeypatch:
            machine = Machine(root / "machine", monkeypatch)
            self.home = machine.sdk("ascend")
            self.hasty = machine.program("hasty-g++", 'exec g++ "$@" -O0')
        sources = "".join(path.read_text() for path in LIBRARY_ROOT.rglob("ascend.cc"))
        headers = {"aclnnop/aclnn_mix.h", *re.findall(r"<(aclnnop/\w+\.h)>", sources)}
        shutil.copytree(SOURCES / "include", self.home / "include", dirs_exist_ok=True)
        write(self.home / "include", dict.fromkeys(headers, f'#include "{SOURCES}/operators.h"\n'))
        includes = (f"-I{SOURCES}/include", f"-I{INCLUDE}")
        run("g++", "-std=c++17", "-O1", "-fPIC", *includes, "-c", SOURCES / "opapi.cc", cwd=root)
        self.library = ctypes.CDLL(str(self.link(self.home / "lib64")))
        self.library.stand_in_report.restype = self.library.stand_in_ran.restype = ctypes.c_char_p

    def link(self, folder, *flags):
        options = ("-shared", "-Wl,-soname,libopapi.so", *flags)
        run("g++", *options, self.root / "opapi.o", "-o", folder / "libopapi.so")
        return folder / "libopapi.so"

    def outcomes(self, project, operators=(), archs=()):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("OPFORGE_CACHE_DIR", str(self.root / "cache"))
            monkeypatch.setenv("ASCEND_HOME_PATH", str(self.home))
            monkeypatch.setenv("CXX", str(self.hasty))
            return build_project(project, ["ascend"], archs, operators)

    def build(self, project, operators=()):
        outcomes = self.outcomes(project, operators)
        assert [outcome.reason for outcome in outcomes if outcome.reason] == []
        return {outcome.name: outcome.path for outcome in outcomes}

    def ran(self):
        """The operators that were launched since this was last asked."""
        return self.library.stand_in_ran().decode().split()


@pytest.fixture(scope="session")
def cann(tmp_path_factory):
    return Cann(tmp_path_factory.mktemp("cann"))
