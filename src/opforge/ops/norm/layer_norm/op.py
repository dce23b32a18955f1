from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS)
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Give each row of x [..., hidden] mean 0 and variance 1, then scale by weight and add bias.

    weight and bias are [hidden]. The arithmetic is in float32, and the result is rounded once.
    """
    require(x.ndim > 0, "x must be [..., hidden]")
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            require(vector.shape == x.shape[-1:], f"{name} must be [hidden]")
    return x.like()


@layer_norm.backward("x", "weight", "bias")
def gradients(ops: Any, grad: Any, x: Any, weight: Any, eps: float) -> Any:
    return ops.layer_norm_backward(grad, x, weight, eps)


def _case(*shape: int, mean: float = 0.0, std: float = 1.0) -> dict[str, Any]:
    vector = normal(shape[-1])
    return {"x": normal(*shape, mean=mean, std=std), "weight": vector, "bias": vector}


@layer_norm.samples
def samples() -> Iterator[dict[str, Any]]:
    for shape in [(7,), (33, 127), (2, 19, 128), (2, 40968), (9, 1), (0, 8), (3, 0)]:
        yield _case(*shape)
    yield _case(5, 136, mean=100) | {"bias": None, "_label": "a large mean"}
    yield _case(6, 96, std=0.1) | {"weight": None, "eps": 0.5}
    yield {"x": normal(5, 37, mean=1)}


@layer_norm.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    for tokens in (1024 if device == "cpu" else 16384, 1):
        yield _case(tokens, 4096)
