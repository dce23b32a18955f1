"""Write a native ML operator without framework headers, build it in seconds, and know what ran."""

import importlib
from typing import TYPE_CHECKING, Any

from opforge.contract import (
    FLOATS,
    INTEGERS,
    DType,
    LaunchOnly,
    Overwritten,
    Seed,
    Tensor,
    at_most,
    bfloat16,
    bool_,
    complex64,
    complex128,
    constant,
    derived,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    integers,
    normal,
    operator,
    require,
    uint8,
    uniform,
)
from opforge.errors import Error
from opforge.version import __version__ as __version__

if TYPE_CHECKING:
    from opforge.frameworks.blocks import policy, trace
    from opforge.frameworks.package import export, load, which
    from opforge.frameworks.torch.random import philox_uniform
    from opforge.models import accelerate, log_probs
    from opforge.runtime.registry import register
    from opforge.runtime.selection import cache_info

__all__ = [
    "FLOATS",
    "INTEGERS",
    "DType",
    "Error",
    "LaunchOnly",
    "Overwritten",
    "Seed",
    "Tensor",
    "accelerate",
    "at_most",
    "bfloat16",
    "bool_",
    "cache_info",
    "complex64",
    "complex128",
    "constant",
    "derived",
    "export",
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
    "load",
    "log_probs",
    "normal",
    "operator",
    "philox_uniform",
    "policy",
    "register",
    "require",
    "trace",
    "uint8",
    "uniform",
    "which",
]

# Imported on first use, so that an op.py and the command line pay only for the contract.
_LAZY = {
    "accelerate": "models",
    "cache_info": "runtime.selection",
    "export": "frameworks.package",
    "load": "frameworks.package",
    "philox_uniform": "frameworks.torch.random",
    "log_probs": "models",
    "policy": "frameworks.blocks",
    "register": "runtime.registry",
    "trace": "frameworks.blocks",
    "which": "frameworks.package",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("opforge.ops")
    if name not in _LAZY:
        raise AttributeError(f"module 'opforge' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"opforge.{_LAZY[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
