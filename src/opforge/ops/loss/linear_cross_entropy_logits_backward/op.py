from collections.abc import Iterator
from typing import Annotated, Any

from opforge import Tensor, bfloat16, float32, int64, integers, normal, operator, require


@operator(
    dtypes=[bfloat16],
    outputs=("slopes", "total", "normaliser", "picked"),
    backward_of="linear_cross_entropy",
)
def linear_cross_entropy_logits_backward(
    hidden: Tensor, weight: Tensor, target: Annotated[Tensor, int64], scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The cross entropy's gradient by the logits, hidden @ weight.T * scale, before it is divided.

    slopes / total[:, None] is softmax(logits) less one at the target. total is the sum of
    exp(logits - shift), where shift is 0 or the row's largest logit. normaliser is
    logsumexp(logits), and picked is the target's logit, or NaN for a target out of range.
    """
    require(hidden.ndim == 2, "hidden must be [tokens, width]")
    require(weight.ndim == 2, "weight must be [classes, width]")
    require(weight.shape[1] == hidden.shape[1], "weight must be [classes, width]")
    require(weight.shape[0] > 0, "weight must have at least one class")
    require(target.shape == hidden.shape[:1], "target must be [tokens]")
    require(scale > 0, "scale must be positive")
    total, normaliser, picked = (hidden.like(target.shape, float32) for _ in range(3))
    return hidden.like((hidden.shape[0], weight.shape[0])), total, normaliser, picked


def _case(tokens: int, width: int, classes: int, scale: float, mean: float = 0) -> dict[str, Any]:
    return {
        "hidden": normal(tokens, width, mean=mean),
        "weight": normal(classes, width, mean=-mean, std=width**-0.5),
        "target": integers(tokens, high=classes),
        "scale": scale,
    }


@linear_cross_entropy_logits_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    yield _case(270, 72, 1096, 0.5)
    yield _case(3, 8, 8, 1.0)
    yield _case(9, 64, 520, 0.25, mean=3) | {"_label": "low logits"}
    yield _case(0, 8, 8, 1.0)
    yield _case(5, 7, 3, 1.0)


@linear_cross_entropy_logits_backward.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    yield _case(256, 512, 8192, 1.0) if device == "cpu" else _case(4096, 2048, 128256, 1.0)
