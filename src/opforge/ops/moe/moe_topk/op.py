from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, constant, int64, normal, operator, require


@operator(dtypes=FLOATS, outputs=("weights", "expert_ids"))
def moe_topk(logits: Tensor, k: int, normalize: bool = True) -> tuple[Tensor, Tensor]:
    """Softmax over logits [..., experts], the top k, then scaling to a sum of one if asked.

    Gives weights [..., k] and int64 expert_ids [..., k], largest first. Of equal logits, the
    lower expert comes first.
    """
    require(logits.ndim > 0, "logits must be [..., experts]")
    require((k >= 1) & (k <= logits.shape[-1]), "k must be from 1 to the number of experts")
    shape = (*logits.shape[:-1], k)
    return logits.like(shape), logits.like(shape, int64)


@moe_topk.backward("logits")
def gradient(ops: Any, grad_weights: Any, logits: Any, expert_ids: Any, normalize: bool) -> Any:
    return ops.moe_topk_backward(grad_weights, logits, expert_ids, normalize)


@moe_topk.samples
def samples() -> Iterator[dict[str, Any]]:
    yield {"logits": normal(67, 64), "k": 8}
    yield {"logits": normal(2, 9, 7), "k": 2, "normalize": False}
    yield {"logits": normal(3, 300, std=4.0), "k": 35, "normalize": False}
    yield {"logits": normal(1), "k": 1}
    yield {"logits": normal(0, 8), "k": 2}
    masked = -float("inf")
    ties = [[1.0, 2.0, 2.0, 1.0], [-0.0, 0.0, -0.0, 0.0], [masked, masked, -900.0, masked]]
    yield {"logits": constant(ties), "k": 3, "_label": "ties"}


@moe_topk.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    yield {"logits": normal(8192, 64), "k": 8}
    yield {"logits": normal(1, 128), "k": 8}
