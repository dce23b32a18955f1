from functools import partial
from typing import Any

from opforge import Tensor

from .. import forward, passes_triton

launch = partial(forward.cross_entropy, passes_triton)


def plan(hidden: Tensor, *others: Any) -> str | None:
    return passes_triton.why_not(hidden)
