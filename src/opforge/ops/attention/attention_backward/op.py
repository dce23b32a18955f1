from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, Tensor, float32, float64, normal, operator, require

from ..dense import check, sample_cases


@operator(dtypes=FLOATS, outputs=("grad_q", "grad_k", "grad_v"))
def attention_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Annotated[Tensor, float32, float64],
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of attention(q, k, v), given dy, that of `out`, and the scores' logsumexp."""
    require(logsumexp.shape == check(q, k, v).shape, "logsumexp must be [B, H, S]")
    require((dy.shape == q.shape) & (out.shape == q.shape), "dy and out must have the shape of q")
    return q.like(), k.like(), v.like()


@attention_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    for case in sample_cases():
        logsumexp = normal(*case["q"].shape[:3], mean=5.0, std=0.1)
        yield case | {"dy": case["q"], "out": case["q"], "logsumexp": logsumexp, "_gradients": []}
