from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, Tensor, constant, float32, float64, int64, normal, operator, require


@operator(dtypes=FLOATS, outputs=("weights", "expert_ids"))
def moe_topk(
    logits: Tensor,
    k: int,
    normalize: bool = True,
    scoring: str = "softmax",
    bias: Annotated[Tensor, float32, float64] | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The k experts that score best by the "softmax" or "sigmoid" of logits [..., experts].

    Gives weights [..., k] and int64 expert_ids [..., k], best first. Of equals, the lower expert
    comes first. bias [experts] is added to the scores for choosing only. The experts form `groups`
    equal groups, each scored by the sum of its two best, and only the best top_groups are chosen
    from. The weights are the unbiased scores, scaled to a sum of one if asked, times scale.
    """
    require(logits.ndim > 0, "logits must be [..., experts]")
    experts = logits.shape[-1]
    require((k >= 1) & (k <= experts), "k must be from 1 to the number of experts")
    require(scoring in ("softmax", "sigmoid"), 'scoring must be "softmax" or "sigmoid"')
    if bias is not None:
        require(bias.shape == (experts,), "bias must be [experts]")
    require((top_groups >= 1) & (top_groups <= groups), "top_groups must be from 1 to groups")
    if groups > 1:
        require(experts % groups == 0, "groups must divide the number of experts")
        require(experts >= 2 * groups, "a group must have at least two experts")
        require(k * groups <= experts * top_groups, "top_groups groups must hold k experts")
    shape = (*logits.shape[:-1], k)
    return logits.like(shape), logits.like(shape, int64)


@moe_topk.backward("logits")
def gradient(
    ops: Any,
    grad_weights: Any,
    logits: Any,
    expert_ids: Any,
    normalize: bool,
    scoring: str,
    scale: float,
) -> Any:
    return ops.moe_topk_backward(grad_weights, logits, expert_ids, normalize, scoring, scale)


@moe_topk.backward("bias")
def no_gradient() -> None:
    return None


def biased(tokens: int, experts: int, k: int, **others: Any) -> dict[str, Any]:
    return {
        "logits": normal(tokens, experts),
        "k": k,
        "scoring": "sigmoid",
        "bias": normal(experts, std=0.1),
        "_gradients": ["logits"],
    } | others


@moe_topk.samples
def samples() -> Iterator[dict[str, Any]]:
    yield {"logits": normal(67, 64), "k": 8}
    yield biased(9, 256, 8, groups=8, top_groups=4, scale=2.5)
    yield {"logits": normal(2, 9, 7), "k": 2, "normalize": False}
    yield {"logits": normal(3, 300, std=4.0), "k": 35, "normalize": False}
    yield {"logits": normal(1), "k": 1}
    yield {"logits": normal(0, 8), "k": 2}
    masked = -float("inf")
    ties = [[1.0, 2.0, 2.0, 1.0], [-0.0, 0.0, -0.0, 0.0], [masked, masked, -900.0, masked]]
    yield {"logits": constant(ties), "k": 3, "_label": "ties"}
    yield {"logits": normal(5, 24), "k": 3, "scoring": "sigmoid", "normalize": False, "scale": 0.5}
    yield biased(7, 21, 4, groups=7, top_groups=2, scoring="softmax")
    yield biased(2, 96, 34, groups=3, top_groups=2)
    yield biased(2, 1100, 5, scoring="softmax", normalize=False, scale=3.0)


@moe_topk.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    yield {"logits": normal(8192, 64), "k": 8}
    yield {"logits": normal(1, 128), "k": 8}
    yield biased(8192, 256, 8, groups=8, top_groups=4, scale=2.5, _label="DeepSeek-V3")
    yield biased(8192, 160, 8, scale=2.5, _label="GLM-4.5")
