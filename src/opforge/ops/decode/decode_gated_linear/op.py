from collections.abc import Iterator
from typing import Annotated, Any

from opforge import DType, Tensor, bfloat16, float16, float32, int8, operator, require

from ..dtypes import DTYPES
from ..linear_contract import Weight, case, check


@operator(dtypes=DTYPES, autocast="none")
def decode_gated_linear(
    x: Tensor,
    gate_weight: Weight,
    up_weight: Weight,
    bias: Tensor | None = None,
    scales: Annotated[Tensor, float32] | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    round_first: bool = True,
    activation: str = "silu",
) -> Tensor:
    """activation(x @ gate_weight.T) * (x @ up_weight.T), for a few rows x [R, K].

    The weights are [N, K]. bias and scales are [2N], the gate's first, and they and the norm are as
    in decode_linear. activation is "silu", "gelu" or "gelu_tanh".
    """
    require(up_weight.shape == gate_weight.shape, "the two weights must have one shape")
    check(x, (gate_weight, up_weight), bias, scales, norm_weight)
    require(
        activation in ("silu", "gelu", "gelu_tanh"),
        'activation must be "silu", "gelu" or "gelu_tanh"',
    )
    return x.like((x.shape[0], gate_weight.shape[0]))


def _case(kind: DType, rows: int, width: int, height: int, **options: bool) -> dict[str, Any]:
    return case(kind, rows, width, {"gate_weight": height, "up_weight": height}, **options)


@decode_gated_linear.samples
def samples() -> Iterator[dict[str, Any]]:
    gemma = {"activation": "gelu_tanh", "offset": 1.0, "round_first": False}
    yield _case(bfloat16, 1, 576, 19, norm=True)
    yield _case(float16, 9, 128, 17, norm=True, bias=True) | gemma
    yield _case(float32, 3, 37, 5, bias=True) | {"activation": "gelu"}
    yield _case(int8, 2, 1088, 11, norm=True, bias=True)
    yield _case(int8, 0, 8, 3)


@decode_gated_linear.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    width, inner = (576, 1536) if device == "cpu" else (2048, 8192)
    for kind, rows in ((bfloat16, 1), (bfloat16, 8), (int8, 1)):
        yield _case(kind, rows, width, inner, norm=True)
