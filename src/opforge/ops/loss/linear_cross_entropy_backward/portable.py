from functools import partial
from typing import Any

from opforge import Tensor

from .. import backward, passes_triton

launch = partial(backward.cross_entropy, passes_triton)


def plan(dloss: Tensor, hidden: Tensor, *others: Any) -> str | None:
    return passes_triton.why_not(hidden)
