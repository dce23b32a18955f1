"""Imitates rounding with noise, to learn how far it can move each element of a result.

This is Monte Carlo arithmetic. The reference runs in float64, and the result of each of its steps
is scaled by a random factor as near to 1 as a rounding is. An element whose terms cancel moves by
a rounding of those terms; one that is merely small moves by a rounding of itself.
"""

import functools
import math
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from opforge.quality.steps import Steps

_EXACT = frozenset(
    """_to_copy _unsafe_view abs amax amin aminmax cat ceil clamp clamp_max clamp_min clone
    constant_pad_nd copy cummax cummin embedding fill flip floor gather index index_select kthvalue
    masked_fill masked_select max max_pool2d_with_indices max_pool3d_with_indices maximum median
    min minimum neg relu repeat roll round scatter select_backward sgn sign slice_backward sort
    stack threshold_backward topk tril triu trunc where zero""".split()  # noqa: SIM905
)
"""Steps that only move or choose values, which a later step may compare or use as an index."""

_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "convolution"})
"""Matrix units take their operands in the narrow dtype, where small ones underflow."""

_ABSOLUTE = frozenset({"tanh", "expm1", "elu", "log", "log2", "log1p", "sin", "cos"})
"""Functions whose usual formulas, such as exp(x) - 1, are accurate beside 1, not beside zero."""

_LOGS_OF_SUMS = frozenset(
    {"logsumexp", "logcumsumexp", "logaddexp", "softplus", "log_sigmoid_forward"}
)
"""The relative error of the sum is the absolute error of its logarithm."""

_FAST_TANH = 2.0**-11
"""The error of a GPU's tanh instruction, which GELUs in 16 bits use."""


class Precision(NamedTuple):
    """The sizes of the errors that an honest kernel makes in one call."""

    step: float
    """The relative error of one step."""
    accumulation: float
    """That of a sum, which is kept in float32 or wider and may be taken in any order."""
    subnormal: float
    """The spacing of the smallest numbers in the narrowest dtype."""
    negligible: float
    """Below this size, a result may have passed through a subnormal that was flushed to zero."""


def precision_of(inputs: Sequence[torch.Tensor], outputs: Iterable[torch.Tensor]) -> Precision:
    """From the narrowest dtype in a call, and the longest sum that it could hold."""
    outputs = list(outputs)
    floats = [torch.finfo(each.dtype) for each in (*inputs, *outputs) if is_inexact(each)]
    single = torch.finfo(torch.float32)
    narrow = max((each for each in floats if each.bits > 8), key=lambda f: f.eps, default=single)
    wide = narrow if narrow.bits >= 32 else single
    fewest = min((each.numel() for each in outputs if each.numel()), default=1)
    terms = max(max([each.numel() // fewest, *each.shape]) for each in inputs)
    accumulation = max(32, math.sqrt(terms) / 2) * wide.eps
    return Precision(
        max(narrow.eps, accumulation), accumulation, narrow.tiny * narrow.eps, wide.tiny / wide.eps
    )


def is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def rounded(value: Any) -> Any:
    """The same value, which inside a Noise block has been through one rounding."""
    return value * 1 if _takes_noise(value) else value


class Noise(Steps):
    """Disturbs every floating-point step that PyTorch takes inside the block, backward too."""

    def __init__(self, precision: Precision, seed: int) -> None:
        super().__init__()
        self._precision = precision
        self._chance = random.Random(seed)

    def __torch_dispatch__(self, step: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _rounding_step(step)
        if name is None or not any(map(is_inexact, args)):
            return step(*args, **kwargs)
        if name in _PRODUCTS and self._precision.subnormal > self._precision.negligible:
            kept = int(step.overloadpacket.__name__.endswith("_"))  # Written, so it must stay.
            args = [*args[:kept], *map(self._underflowed, args[kept:])]
        absolute = self._absolute_error(name, args)
        result = step(*args, **kwargs)
        for output in result if isinstance(result, tuple | list) else (result,):
            if _takes_noise(output):
                output.mul_(1 + self._precision.step * self._noise(output))
                if absolute is not None:
                    error = absolute * self._noise(output)
                    output.add_(error * output if name == "_softmax" else error)
        return result

    def _absolute_error(self, name: str, args: Sequence[Any]) -> torch.Tensor | float | None:
        """What kernels lose inside a function that PyTorch takes as one step."""
        precision = self._precision
        if name in _ABSOLUTE:
            return precision.accumulation
        if name in _LOGS_OF_SUMS:
            return precision.step
        if name in ("gelu", "gelu_backward"):  # 1 + tanh(u) cancels.
            return _finite(args[0].abs()) * (min(precision.step, _FAST_TANH) / 2)
        if name in ("_softmax", "_log_softmax") and args[0].numel():  # x - logsumexp(x) does too.
            largest = _finite(args[0].amax(args[1], keepdim=True).abs())
            return largest * precision.accumulation + precision.step * (name == "_log_softmax")
        if name == "_softmax_backward_data":
            # Flash attention takes its sum from the rounded output, not from these very terms.
            return _finite(args[0].square()).mean().sqrt().mul(args[1]) * precision.step
        return None

    def _underflowed(self, value: Any) -> Any:
        if not _takes_noise(value):
            return value
        return value + self._precision.subnormal * self._noise(value) * (value != 0)

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        """Uniform from -1 to 1. A window on one pool costs far less than new random numbers."""
        count = like.numel()
        pool = _pool(max(count.bit_length() + 1, 18), like.device)
        start = self._chance.randrange(len(pool) - count)
        return pool[start : start + count].view(like.shape)


@functools.cache
def _rounding_step(step: Any) -> str | None:
    """The operator's name, unless it rounds nothing."""
    name: str = step.overloadpacket.__name__.removesuffix("_")
    makes = name.startswith("new_") or name.endswith("_like")
    views = step.is_view or torch.Tag.inplace_view in step.tags
    return None if makes or views or name in _EXACT else name


@functools.lru_cache(maxsize=8)
def _pool(bits: int, device: torch.device) -> torch.Tensor:
    values = torch.empty(1 << bits, dtype=torch.float64)
    return values.uniform_(-1, 1, generator=torch.Generator().manual_seed(bits)).to(device)


def _takes_noise(value: Any) -> bool:
    return is_inexact(value) and value.itemsize >= 4


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(nan=0.0, posinf=0.0)
