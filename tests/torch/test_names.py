"""Names that Python allows and PyTorch keeps for itself."""

import pytest
import torch

import opforge
from support import write

OPERATORS = ["name", "_dir", "NoneType", "default", "op"]
OP = """
    from opforge import FLOATS, Tensor, operator
    @operator(dtypes=FLOATS)
    def {name}(self: Tensor, NoneType: float, Ellipsis: int = 1, Tensor_: str = "a b") -> Tensor:
        return self.like()
"""
REFERENCE = """
    def {name}(self, NoneType, Ellipsis, Tensor_):
        return self * NoneType + Ellipsis + len(Tensor_)
"""


@pytest.mark.parametrize("package", ["named", "load_library", "higher_order", "prim", "aten"])
def test_operators_parameters_and_packages_may_have_such_names(tmp_path, package):
    files = {"pyproject.toml": f'tool.opforge.package = "{package}"'}
    for name in OPERATORS:
        files[f"{package}/{name}/op.py"] = OP.format(name=name)
        files[f"{package}/{name}/reference.py"] = REFERENCE.format(name=name)
    ops = opforge.load(write(tmp_path, files))

    for name in OPERATORS:
        with torch.autocast("cpu"):  # So that the call goes through the dispatcher.
            assert getattr(ops, name)(torch.ones(1), NoneType=2.0).item() == 6, name
