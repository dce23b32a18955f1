from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, Tensor, int32, int64, operator

from ..contract import case, check, check_terms, loss_gradients, sample_cases


@operator(dtypes=FLOATS, outputs=("loss", "normaliser"), saved=("normaliser",), autocast="lower")
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Annotated[Tensor, int64, int32],
    ignore_index: int = -100,
    reduction: str = "mean",
    bias: Tensor | None = None,
    scale: float = 1.0,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    precompute: str = "none",
) -> tuple[Tensor, Tensor]:
    """cross_entropy(hidden @ weight.T, target) in float32, without holding all the logits.

    hidden is [..., width], weight [classes, width] and target [...]. The reduction is "mean", over
    the targets that are not ignored, "sum" or "none". The logits are (products + bias) * scale,
    then soft_cap * tanh(logits / soft_cap). Each counted token adds z_loss * logsumexp(logits)**2.

    precompute names the gradients to make in the forward pass, which saves computing the logits
    again: "none", "hidden" or "all". A PyTorch call that leaves it out gets what it will need.
    """
    outputs = check(hidden, weight, target, reduction, bias, precompute)
    check_terms(weight, bias, soft_cap, label_smoothing)
    return outputs


@linear_cross_entropy.backward("hidden", "weight", "bias")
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
    bias: Any,
    scale: float,
    soft_cap: float | None,
    label_smoothing: float,
    z_loss: float,
    precompute: str,
) -> Any:
    call = hidden, weight, target, normaliser, ignore_index, reduction, bias
    terms = scale, soft_cap, label_smoothing, z_loss
    return loss_gradients(ops, needs, grad, *call, terms, precompute)


@linear_cross_entropy.samples
def samples() -> Iterator[dict[str, Any]]:
    yield from sample_cases()
    yield case((6,), 16, 40, _gradients=["hidden"])


@linear_cross_entropy.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    tokens, width, classes = (256, 128, 32000) if device == "cpu" else (8192, 2048, 128256)
    yield case((tokens,), width, classes)
    yield case((tokens,), width, classes, soft_cap=30.0, _label="soft cap")
    yield case((tokens,), width, classes, precompute="all", _label="gradients precomputed")
