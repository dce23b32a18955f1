"""The library's CPU kernels, held to the instruction sets below this processor's best."""

from pathlib import Path

import pytest

from support import REPOSITORY, python
from support.library import LIBRARY

pytestmark = pytest.mark.slow

LOWER = ["scalar", "avx2"] if "avx512f" in Path("/proc/cpuinfo").read_text() else ["scalar"]
NATIVE = [name for name, folder in LIBRARY.operators.items() if (folder.path / "cpu.cc").exists()]

VERIFY_THE_KERNELS = """
    import sys
    from opforge.project.model import open_library
    from opforge.quality.cases import open_device
    from opforge.quality.results import Result
    from opforge.quality.subject import subjects
    from opforge.quality.verify import verify

    for subject in subjects(open_library(), sys.argv[1:], open_device("cpu")):
        name, ids = subject.operator.name, {each.id for each in subject.implementations()}
        others = [Result(name, other, skipped=True) for other in ids - {"vendor.cpu"}]
        (result,) = (each for each in verify(subject, crashed=others) if each not in others)
        assert result.ok and result.calls, result
        print(name)
"""


@pytest.mark.parametrize("limit", LOWER)
def test_they_pass_verify(limit):
    done = python(VERIFY_THE_KERNELS, *NATIVE, env={"OPFORGE_CPU_ISA": limit}, cwd=REPOSITORY)

    assert sorted(done.stdout.split()) == sorted(NATIVE)
