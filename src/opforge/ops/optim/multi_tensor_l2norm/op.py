from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, float32, float64, normal, operator

from ..lists import benchmark_shapes, sample_shapes


@operator(dtypes=FLOATS, outputs=("norm", "norms"), autocast="none")
def multi_tensor_l2norm(
    tensors: list[Tensor], per_tensor: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The L2 norm [] of all the tensors together, and with per_tensor that of each [tensors].

    Both are float32, or float64 for float64.
    """
    first = tensors[0]
    dtype = float64 if first.dtype == float64 else float32
    return first.like((), dtype), first.like((len(tensors),), dtype) if per_tensor else None


@multi_tensor_l2norm.samples
def samples() -> Iterator[dict[str, Any]]:
    one, several = ([normal(*shape) for shape in shapes] for shapes in sample_shapes())
    yield {"tensors": one}
    yield {"tensors": several, "per_tensor": True}
    yield {"tensors": [normal(0, 3)], "per_tensor": True}


@multi_tensor_l2norm.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    yield {"tensors": [normal(*shape) for shape in benchmark_shapes(device)], "_gradients": ()}
