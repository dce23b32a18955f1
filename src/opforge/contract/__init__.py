"""What an op.py uses to state an operator's contract. `opforge` exports the public names."""

from opforge.contract.dtypes import DType
from opforge.contract.operator import Contract
from opforge.contract.tensor import Tensor

__all__ = ["Contract", "DType", "Tensor"]
