"""Small faults are planted in the library's own CPU kernels, and verify must catch every one."""

import random
import re
import shutil
from pathlib import Path

import pytest
import torch

from opforge import bfloat16, float16, float32
from opforge.project.model import LIBRARY_ROOT, open_project
from opforge.quality.subject import Subject, subjects
from opforge.quality.verify import verify
from support import write

pytestmark = pytest.mark.slow

HEADER = Path(__file__).with_name("faulty_simd.h")
FAULTS = re.findall(r"\w+", re.search(r"enum Fault {(.*?)}", HEADER.read_text(), re.DOTALL)[1])
DTYPES = (float32, float16, bfloat16)

# The least size of each fault in those dtypes. It is drawn from there up to twice that.
SIZES = {
    "scales_a_column": (1e-4, 1e-2, 8e-2),
    "scales_the_tail": (1e-4, 1e-2, 5e-2),
    "zeroes_small_results": (1e-3, 1e-3, 1e-3),
    "adds_an_offset": (1e-5, 1e-4, 1e-3),
    "rounds_through_half": (0, None, None),
    "flushes_small_inputs": (6e-5, 6e-5, 6e-5),
    "saturates_large_inputs": (50, 50, 50),
    "misses_the_last_input": (0, 0, 0),
    "leaves_the_last_result": (0, 0, 0),
    "writes_one_too_many": (0, 0, 0),
    "pads_with_rubbish": (0.1, 0.5, 1),
    "sums_in_bfloat16": (0, 0, 0),
    "cuts_long_sums_short": (0, 0, None),
    "exp_is_rough": (2e-4, 2e-2, 1e-1),
    "exp_underflows_early": (2, 2, 2),
}
ANYWHERE = [name for name in SIZES if not re.search("sum|exp|pads", name)]
IN_SUMS = ["sums_in_bfloat16", "cuts_long_sums_short"]
IN_EXP = ["exp_is_rough", "exp_underflows_early"]
PLANTED = {
    "rms_norm": [*ANYWHERE, *IN_SUMS, "pads_with_rubbish"],
    "rms_norm_backward": [*ANYWHERE, *IN_SUMS, "pads_with_rubbish"],
    "layer_norm": [*ANYWHERE, *IN_SUMS],
    "swiglu": [*ANYWHERE, *IN_EXP],
    "swiglu_backward": [*ANYWHERE, *IN_EXP],
    "rope": ANYWHERE,
    "moe_unpermute": ANYWHERE,
    "paged_attention": [*ANYWHERE, *IN_EXP],
}


@pytest.fixture(scope="module")
def faulty_library(tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    package = shutil.copytree(LIBRARY_ROOT, root / "src/planted", ignore=lambda *_: ["__pycache__"])
    shutil.copy(HEADER, package)
    for source in (*package.glob("*/**/*.h"), *package.glob("*/**/*.cc")):
        header = "../" * (len(source.relative_to(package).parts) - 1) + HEADER.name
        text = source.read_text().replace("<opforge/simd.h>", f'"{header}"')
        source.write_text(text.replace("opforge::simd", "faulty"))
    settings = '[project]\nname = "planted"\nversion = "0"\n[tool.opforge]\n'
    return write(root, {"pyproject.toml": settings, "src/planted/__init__.py": ""})


@pytest.mark.parametrize("name", PLANTED)
def test_every_planted_fault_is_caught(faulty_library, name, monkeypatch):
    project = open_project(faulty_library)
    contract = project.operator(name).contract
    contract.rules.clear()  # Or a fault in the backward kernel could answer for this one's.
    (subject,) = subjects(project, [name], torch.device("cpu"))
    kernels = [each for each in subject.implementations() if each.id == "vendor.cpu"]
    monkeypatch.setattr(Subject, "implementations", lambda _: kernels)
    chance = random.Random(name)

    def kernel_result(dtypes, fault, size):
        monkeypatch.setattr(contract, "dtypes", dtypes)
        monkeypatch.setenv("PLANTED_FAULT", f"{FAULTS.index(fault)} {size} {chance.randrange(7)}")
        return verify(subject)[0]

    sound = kernel_result(DTYPES, "none", 0)
    assert sound.ok and sound.calls, sound.detail

    missed = []
    for fault in PLANTED[name]:
        for dtype, least in zip(DTYPES, SIZES[fault], strict=True):
            if least is not None:
                size = least * chance.uniform(1, 2)
                detail = kernel_result((dtype,), fault, size).detail
                if not re.search("is wrong|unwritten|out of bounds", detail):
                    missed.append(f"{fault} of {size:.2g} in {dtype} {detail}")
    assert missed == []
