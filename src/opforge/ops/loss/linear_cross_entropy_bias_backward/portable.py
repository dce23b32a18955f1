from functools import partial
from typing import Any

from opforge import Tensor, float64

from ..cross_entropy_chunks import backward
from ..cross_entropy_triton import differentiate

launch = partial(backward, differentiate)


def plan(dloss: Tensor, hidden: Tensor, *others: Any) -> str | None:
    return "has no float64 variant" if hidden.dtype == float64 else None
