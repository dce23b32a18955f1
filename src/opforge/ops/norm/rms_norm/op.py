from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS)
def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """Normalise x [..., hidden] by its root mean square and scale by weight [hidden]."""
    require(x.ndim > 0, "x must be [..., hidden]")
    require(weight.shape == x.shape[-1:], "weight must be [hidden]")
    return x.like()


@rms_norm.backward("x", "weight")
def gradients(ops: Any, grad: Any, x: Any, weight: Any, eps: float) -> Any:
    return ops.rms_norm_backward(grad, x, weight, eps)


@rms_norm.samples
def samples() -> Iterator[dict[str, Any]]:
    for shape in [(7,), (33, 127), (2, 67, 128), (5, 4096), (3, 40968), (9, 1), (0, 8), (3, 0)]:
        yield {"x": normal(*shape), "weight": normal(shape[-1])}
    yield {"x": normal(6, 96, std=0.1), "weight": normal(96), "eps": 0.5}


@rms_norm.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    yield {"x": normal(1024 if device == "cpu" else 16384, 4096), "weight": normal(4096)}
    yield {"x": normal(1, 4096), "weight": normal(4096)}
