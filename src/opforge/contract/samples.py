"""Descriptions of input tensors, from which verify and bench make real ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from opforge.contract.dtypes import DType
from opforge.errors import Error

VARIANTS = ("negative", "tiny", "large", "masked")
"""The ways in which verify changes a sample's values."""


@dataclass(frozen=True)
class Sample:
    """Its dtype is the one under test, or the first that its parameter allows, unless given."""

    fill: Literal["normal", "uniform", "integers", "constant", "derived"]
    shape: tuple[int, ...]
    parameters: tuple[Any, ...]
    dtype: DType | None

    def __post_init__(self) -> None:
        if len(self.shape) == 1 and isinstance(self.shape[0], tuple | list):  # normal((3, 4))
            object.__setattr__(self, "shape", tuple(self.shape[0]))


def normal(*shape: int, mean: float = 0.0, std: float = 1.0, dtype: DType | None = None) -> Sample:
    return Sample("normal", shape, (mean, std), dtype)


def uniform(*shape: int, low: float = 0.0, high: float = 1.0, dtype: DType | None = None) -> Sample:
    return Sample("uniform", shape, (low, high), dtype)


def integers(*shape: int, low: int = 0, high: int, dtype: DType | None = None) -> Sample:
    """Whole numbers from low up to, but not including, high."""
    return Sample("integers", shape, (low, high), dtype)


def constant(values: Any, dtype: DType | None = None) -> Sample:
    """Exactly these values, given as a number or nested lists."""
    return Sample("constant", (), (values,), dtype)


def derived(function: Callable[..., Any], *sources: Sample, dtype: DType | None = None) -> Sample:
    """function(*sources), computed in PyTorch, for inputs that must agree with one another.

    Within a call, one source object has one set of values: those of the first argument that it
    is, if any. Otherwise it is float32, or int64 for integers(...), unless it has a dtype.
    """
    if not callable(function) or not all(isinstance(source, Sample) for source in sources):
        raise Error(
            "derived takes a function, then the samples that it is given",
            fix="derived(lambda x: x.abs().amax(-1), normal(4, 64))",
        )
    return Sample("derived", (), (function, *sources), dtype)
