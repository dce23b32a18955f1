"""NumPy's dtypes, which are also JAX's, in opforge's terms."""

import contextlib
import functools
from typing import Any

import numpy as np

from opforge.contract import DType, dtypes
from opforge.contract.signature import Kind, Parameter
from opforge.errors import Error


@functools.cache
def own_dtype(dtype: Any) -> DType:
    """One that opforge does not know keeps its name, for the contract to refuse."""
    return dtypes.BY_NAME.get(str(dtype)) or DType(str(dtype), -1, 0)


@functools.cache
def numpy_dtype(dtype: DType) -> Any:
    with contextlib.suppress(TypeError):
        return np.dtype(dtype.name)
    try:
        import ml_dtypes
    except ImportError:
        raise Error(f"NumPy has no {dtype} of its own", fix="pip install ml_dtypes") from None
    return np.dtype(getattr(ml_dtypes, dtype.name))


def own_value(parameter: Parameter, value: Any) -> Any:
    """A dtype or its class becomes a DType, and a NumPy scalar what its parameter takes."""
    if isinstance(value, np.generic) and parameter.kind is Kind.TENSOR:
        return np.broadcast_to(value, ())  # Read-only, as the scalar is.
    if isinstance(value, np.bool_):
        return bool(value)
    return own_dtype(np.dtype(value)) if isinstance(value, np.dtype | type) else value
