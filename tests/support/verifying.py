"""Writes small operators in Python, and verifies them."""

import textwrap

import torch

from opforge.project.model import open_project
from opforge.quality.subject import subjects
from opforge.quality.verify import verify
from support import write

IMPORTS = "import math\nimport os\nimport torch\nfrom typing import Annotated\n"


def add_operator(root, name, contract, reference, **kernels):
    """Give the project at `root` an operator, with portable.KEY for each kernel's Python text."""
    files = {"op": "from opforge import *\n" + textwrap.dedent(contract), "reference": reference}
    files |= {f"portable_{key}": text for key, text in kernels.items()}
    texts = {
        f"src/small/{name}/{stem}.py": IMPORTS + textwrap.dedent(text)
        for stem, text in files.items()
        if text
    }
    settings = '[project]\nname = "small"\nversion = "0"\n[tool.opforge]\n'
    return write(root, {"pyproject.toml": settings, "src/small/__init__.py": "", **texts})


def unary(sample, dtypes="FLOATS", output="x.like()", more=""):
    """The contract of f(x), with one sample."""
    return textwrap.dedent(f"""
        @operator(dtypes={dtypes})
        def f(x: Tensor) -> Tensor:
            return {output}

        @f.samples
        def samples():
            yield {{"x": {sample}}}
    """) + textwrap.dedent(more)


def results(project, device="cpu"):
    (subject,) = subjects(open_project(project), [], torch.empty(0, device=device).device)
    return {result.impl: result for result in verify(subject)}


def failures(project, device="cpu"):
    return {impl: each.detail for impl, each in results(project, device).items() if not each.ok}
