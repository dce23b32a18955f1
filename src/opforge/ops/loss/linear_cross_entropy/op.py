from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, Tensor, int32, int64, operator

from ..cross_entropy_contract import case, check, sample_cases


@operator(dtypes=FLOATS, outputs=("loss", "normaliser"), saved=("normaliser",), autocast="lower")
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Annotated[Tensor, int64, int32],
    ignore_index: int = -100,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    """cross_entropy(hidden @ weight.T, target) in float32, without holding all the logits.

    hidden is [..., width], weight [classes, width] and target [...]. The reduction is "mean", over
    the targets that are not ignored, "sum" or "none".
    """
    return check(hidden, weight, target, reduction)


@linear_cross_entropy.backward("hidden", "weight")
def gradients(
    ops: Any,
    needs: frozenset[str],
    grad: Any,
    hidden: Any,
    weight: Any,
    target: Any,
    normaliser: Any,
    ignore_index: int,
    reduction: str,
) -> Any:
    return ops.linear_cross_entropy_backward(
        grad, hidden, weight, target, normaliser, ignore_index, reduction, "weight" not in needs
    )


@linear_cross_entropy.samples
def samples() -> Iterator[dict[str, Any]]:
    yield from sample_cases()
    yield case((6,), 16, 40, _gradients=["hidden"])


@linear_cross_entropy.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    yield case((256,), 128, 32000) if device == "cpu" else case((8192,), 2048, 128256)
