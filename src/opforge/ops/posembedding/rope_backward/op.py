from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, operator

from ..rope_contract import check, sample_cases


@operator(dtypes=FLOATS, outputs=("q_out", "k_out"), backward_of="rope")
def rope_backward(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    unsqueeze_dim: int,
    partial: bool = False,
) -> tuple[Tensor, Tensor]:
    """The transpose of rope: given its outputs' gradients as q and k, its inputs' gradients."""
    check(q, k, cos, sin, unsqueeze_dim, partial)
    return q.like(), k.like()


@rope_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    return sample_cases()
