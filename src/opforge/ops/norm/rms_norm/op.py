from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS)
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, offset: float = 0.0, round_first: bool = True
) -> Tensor:
    """Normalise x [..., hidden] by its root mean square and scale by offset + weight [hidden].

    round_first rounds the normalised x to its dtype before scaling, as Llama does. Without it,
    the product is taken in float32 and rounded once, as Gemma does.
    """
    require(x.ndim > 0, "x must be [..., hidden]")
    require(weight.shape == x.shape[-1:], "weight must be [hidden]")
    return x.like()


@rms_norm.backward("x", "weight")
def gradients(ops: Any, grad: Any, x: Any, weight: Any, eps: float, offset: float) -> Any:
    return ops.rms_norm_backward(grad, x, weight, eps, offset)


def _case(*shape: int, std: float = 1.0) -> dict[str, Any]:
    return {"x": normal(*shape, std=std), "weight": normal(shape[-1])}


@rms_norm.samples
def samples() -> Iterator[dict[str, Any]]:
    for shape in [(7,), (33, 127), (2, 67, 128), (5, 4096), (3, 40968), (9, 1), (0, 8), (3, 0)]:
        yield _case(*shape)
    yield _case(6, 96, std=0.1) | {"eps": 0.5}
    yield _case(5, 136) | {"offset": 1.0, "round_first": False}
    yield _case(5, 37) | {"offset": -0.5}


@rms_norm.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    large = _case(1024 if device == "cpu" else 16384, 4096)
    yield large
    yield large | {"offset": 1.0, "round_first": False, "_label": "Gemma's"}
    yield _case(1, 4096)
