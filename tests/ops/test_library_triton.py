"""Every Triton file of the library, run on the CPU by Triton's interpreter."""

import json
import re
import sys

import pytest

from support import REPOSITORY, run
from support.library import LIBRARY

pytestmark = pytest.mark.slow

FILES = ("portable.py", "vendor_ascend_triton.py")
NAMES = sorted({path.parent.name for file in FILES for path in LIBRARY.root.rglob(file)})


@pytest.fixture(scope="module")
def interpreted():
    command = (sys.executable, "-m", "support.interpreter", *NAMES)
    return json.loads(run(*command, env={"TRITON_INTERPRET": 1}, cwd=REPOSITORY / "tests").stdout)


@pytest.mark.parametrize("name", NAMES)
def test_it_agrees_with_the_reference(name, interpreted):
    result = interpreted["results"][name]

    assert result["problems"] == []
    assert result["passed"] > 0


def test_every_file_that_holds_a_kernel_ran(interpreted):
    files = LIBRARY.root.rglob("*.py")
    written = {str(path) for path in files if re.search(r"(?m)^@triton\.jit", path.read_text())}

    # These ask for a GPU's count of processors. test_grouped_matmul.py runs them on Hopper.
    written.remove(str(LIBRARY.root / "gmm/hopper_triton.py"))

    assert written and written <= set(interpreted["files"])
