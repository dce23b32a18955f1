"""What the contracts of decode_linear and decode_gated_linear share."""

from collections.abc import Sequence
from typing import Annotated, Any

from opforge import DType, Tensor, int8, integers, normal, require, uniform

from .dtypes import DTYPES

Weight = Annotated[Tensor, (*DTYPES, int8)]


def check(
    x: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    scales: Tensor | None,
    norm_weight: Tensor | None,
) -> Any:
    """Gives the number of rows in all the weights."""
    require(x.ndim == 2, "x must be [R, K]")
    for weight in weights:
        require(weight.ndim == 2, "each weight must be [N, K]")
        require(weight.shape[1] == x.shape[1], "each weight must be [N, K], where x is [R, K]")
        require(
            weight.dtype == (x.dtype if scales is None else int8),
            "the weights must all have x's dtype, or all be int8 and come with scales",
        )
    total = sum(weight.shape[0] for weight in weights)
    for name, each in (("bias", bias), ("scales", scales)):
        if each is not None:
            require(each.shape == (total,), f"{name} must have one element for each weight row")
    if norm_weight is not None:
        require(norm_weight.shape == x.shape[1:], "norm_weight must be [K]")
    return total


def case(
    kind: DType,
    rows: int,
    width: int,
    heights: dict[str, int],
    *,
    bias: bool = False,
    norm: bool = False,
    residual: bool = False,
) -> dict[str, Any]:
    """A call with weights of this dtype and these heights, whose products are of about unit size.

    Weights that are not int8 set the call's dtype, so that verify checks each case in one dtype.
    """
    total, size = sum(heights.values()), max(width, 1) ** -0.5
    dtype = None if kind == int8 else kind
    call: dict[str, Any] = {"x": normal(rows, width, dtype=dtype), "_gradients": []}
    for name, height in heights.items():
        codes = integers(height, width, low=-128, high=128, dtype=int8)
        call[name] = codes if kind == int8 else normal(height, width, std=size, dtype=dtype)
    if kind == int8:
        call["scales"] = uniform(total, low=size / 128, high=size / 64)
    if bias:
        call["bias"] = normal(total, dtype=dtype)
    if norm:
        call["norm_weight"] = normal(width, dtype=dtype)
    if residual:
        call["residual"] = normal(rows, total, dtype=dtype)
    return call | {"_label": f"by {kind}[{total}, {width}]"}
