"""Loading a project: any number of times, and whatever its operators and folders are called."""

import gc
import importlib
import sys
import weakref

import pytest
import torch

import opforge
from opforge.project.model import open_project
from support import write

CONTRACT = """
    from opforge import FLOATS, Tensor, operator

    @operator(dtypes=FLOATS)
    def {0}(x: Tensor) -> Tensor:
        return x.like()
"""


def add_operator(folder, name, result="x + 1"):
    reference = f"def {name}(x):\n    return {result}"
    write(folder / name, {"op.py": CONTRACT.format(name), "reference.py": reference})


def test_loading_again_and_again_adds_no_modules_and_spoils_no_earlier_load(scaffold):
    folder = write(
        scaffold / "src/myops", {"late.py": "import itertools\nSTEPS = itertools.count(5)"}
    )
    add_operator(folder, "lazy", "x + next(__import__('late', globals(), level=2).STEPS)")
    first = opforge.load(scaffold)
    assert first.lazy(torch.ones(1)).item() == 6
    opforge.load(scaffold)
    before = len(sys.modules)

    for _ in range(30):
        opforge.load(scaffold)

    assert len(sys.modules) == before
    assert [first.lazy(torch.ones(1)).item() for _ in range(2)] == [7, 8]
    assert opforge.load(scaffold).lazy(torch.ones(1)).item() == 6


def test_an_earlier_load_is_freed(scaffold):
    earlier = weakref.ref(opforge.load(scaffold).scale_add)
    opforge.load(scaffold)
    gc.collect()
    assert earlier() is None


def test_any_name_loads_or_is_refused_alone(scaffold):
    loading = ["name", "default", "load_library", "opforge", "torch", "Mixed", "mixed", "x" * 250]
    refused = ["__path__", "__getattr__", "__class__"]
    for name in (*loading, *refused):
        add_operator(scaffold / "src/myops/more", name, f"x + {len(name) + name.islower()}")

    ops = opforge.load(scaffold)

    for name in loading:
        assert getattr(ops, name)(torch.zeros(1)).item() == len(name) + name.islower()
    assert not set(refused) & set(ops.__all__)
    for name in refused:
        with pytest.raises(opforge.Error, match="cannot be an operator's name"):
            open_project(scaffold).operator(name).contract  # noqa: B018


def test_importing_from_a_family_leaves_the_operator_of_its_name(tmp_path, monkeypatch):
    files = {
        "pyproject.toml": '[tool.opforge]\npackage = "families"',
        "families/__init__.py": "import opforge\nopforge.export(__name__)",
        **dict.fromkeys(["families/norm/common.py", "families/shift.py", "families/tools.py"], ""),
    }
    for name in ("norm", "shift"):
        add_operator(write(tmp_path, files) / "families/norm", name)
    monkeypatch.syspath_prepend(tmp_path)

    for name in ("norm.common", "shift", "tools"):
        importlib.import_module(f"families.{name}")

    families = sys.modules["families"]
    assert families.norm(families.shift(torch.zeros(1))).item() == 2
    assert families.tools is sys.modules["families.tools"]
