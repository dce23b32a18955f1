from functools import partial
from typing import Any

from opforge import Tensor

from .. import backward, passes_triton

launch = partial(backward.log_probs, passes_triton)


def plan(grad_log_probs: Tensor, grad_entropy: Tensor, hidden: Tensor, *others: Any) -> str | None:
    return passes_triton.why_not(hidden)
