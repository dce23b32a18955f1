"""What an op.py uses to state an operator's contract."""

from opforge.contract.checks import require
from opforge.contract.dtypes import (
    FLOATS,
    INTEGERS,
    DType,
    bfloat16,
    bool_,
    complex64,
    complex128,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
)
from opforge.contract.operator import Contract, operator
from opforge.contract.samples import constant, derived, integers, normal, uniform
from opforge.contract.signature import LaunchOnly, Overwritten, Seed
from opforge.contract.tensor import Tensor, at_most

__all__ = [
    "FLOATS",
    "INTEGERS",
    "Contract",
    "DType",
    "LaunchOnly",
    "Overwritten",
    "Seed",
    "Tensor",
    "at_most",
    "bfloat16",
    "bool_",
    "complex64",
    "complex128",
    "constant",
    "derived",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "int8",
    "int16",
    "int32",
    "int64",
    "integers",
    "normal",
    "operator",
    "require",
    "uint8",
    "uniform",
]
