"""Every CUDA source of the library, compiled by nvcc. Nothing here runs them."""

import json
from pathlib import Path

import pytest

from opforge.diagnose.abi.gpu_code import gpu_architectures
from opforge.project.model import LIBRARY_ROOT
from support import REPOSITORY, TOOLS, cli

pytestmark = pytest.mark.slow

NAMES = sorted({source.parent.name for source in LIBRARY_ROOT.rglob("*.cu")})
WHEELS = TOOLS / "nvidia/nvidia"
LIBRARIES = {"CUBLASLT_HOME": WHEELS / "cu13", "NCCL_HOME": WHEELS / "nccl"}


@pytest.mark.parametrize("name", NAMES)
def test_nvcc_compiles(name):
    # Naming both the platform and the operator makes a missing nvcc or library a failure.
    arguments = ("--platform=cuda", "--arch=sm_90", f"--op={name}", "--json")

    done = cli("build", *arguments, env=LIBRARIES, cwd=REPOSITORY)

    libraries = [Path(target["path"]) for target in json.loads(done.stdout)["targets"]]
    assert libraries and all({"sm_90", "sm_90a"} & set(gpu_architectures(e)) for e in libraries)
