from typing import Annotated

from opforge import INTEGERS, Tensor, float32, int32, integers, normal, operator, require


@operator(dtypes=[float32, int32])
def take(x: Tensor, index: Annotated[Tensor, INTEGERS], shape: list[int]) -> Tensor:
    """x[index], laid out in a shape."""
    require(x.ndim == 1 and index.ndim == 1, "x and index must be vectors")
    out = x.like(shape)
    require(out.numel == index.shape[0], "shape must hold one element for each index")
    return out


@take.samples
def samples():
    yield {"x": normal(9, std=50), "index": integers(6, high=9), "shape": [2, 3]}
