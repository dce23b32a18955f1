from functools import partial
from typing import Any

from opforge import Tensor, float64

from ..cross_entropy_chunks import forward
from ..cross_entropy_triton import absorb

launch = partial(forward, absorb)


def plan(hidden: Tensor, *others: Any) -> str | None:
    return "has no float64 variant" if hidden.dtype == float64 else None
