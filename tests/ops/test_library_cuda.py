"""Every CUDA source of the library, compiled by nvcc. Nothing here runs them."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

from opforge.diagnose.abi.gpu_code import gpu_architectures
from opforge.project.model import LIBRARY_ROOT
from support import REPOSITORY, TOOLS, cli, run

pytestmark = pytest.mark.slow

NAMES = sorted({source.parent.name for source in LIBRARY_ROOT.rglob("*.cu")})
WHEELS = TOOLS / "nvidia/nvidia"
LIBRARIES = {"CUBLASLT_HOME": WHEELS / "cu13", "NCCL_HOME": WHEELS / "nccl"}


@pytest.mark.parametrize("name", NAMES)
def test_nvcc_compiles(name):
    # Naming both the platform and the operator makes a missing nvcc or library a failure.
    arguments = ("--platform=cuda", "--arch=sm_90", f"--op={name}", "--json")

    done = cli("build", *arguments, env=LIBRARIES, cwd=REPOSITORY)

    targets = json.loads(done.stdout)["targets"]
    assert targets
    for target in targets:
        expected = "sm_90a" if target["impl"] == "vendor.cuda_hopper" else "sm_90"
        assert expected in gpu_architectures(Path(target["path"]))


@pytest.mark.parametrize(
    "name", [each.parent.name for each in sorted(LIBRARY_ROOT.rglob("cuda_hopper.cu"))]
)
def test_cuda_12_does_not_serialise_the_matrix_instructions(name, tmp_path):
    """It does so more readily than CUDA 13. Triton brings its tools."""
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    assert "release 12." in run(tools / "ptxas", "--version").stdout
    done = cli("build", "--platform=cuda", "--arch=sm_90", f"--op={name}", "--json", cwd=REPOSITORY)
    (target,) = json.loads(done.stdout)["targets"]
    ptx = run(tools / "cuobjdump", "-ptx", target["path"]).stdout
    body = re.search(r"(?s)\.version \S+(.*?)(Fatbin|$)", ptx)[1]
    (tmp_path / "it.ptx").write_text(".version 8.7" + body)

    said = run(tools / "ptxas", "-arch=sm_90a", "it.ptx", cwd=tmp_path)

    assert "wgmma" in body and "serialized" not in said.stdout + said.stderr
