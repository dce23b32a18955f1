from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, Overwritten, Tensor, constant, float32, normal, operator, require

from ..lists import benchmark_shapes, sample_shapes


@operator(dtypes=FLOATS, autocast="none")
def multi_tensor_scale(
    tensors: Overwritten[list[Tensor]],
    scale: Annotated[Tensor, float32],
    found_inf: Overwritten[Annotated[Tensor | None, float32]] = None,
) -> None:
    """Multiply every tensor by scale [], in place.

    found_inf [] becomes 1 if a result is infinite or NaN, and otherwise keeps its value.
    """
    require(scale.ndim == 0, "scale must be one number, of shape []")
    require(found_inf is None or found_inf.ndim == 0, "found_inf must be one number, of shape []")


@multi_tensor_scale.samples
def samples() -> Iterator[dict[str, Any]]:
    one, several = ([normal(*shape) for shape in shapes] for shapes in sample_shapes())
    yield {"tensors": one, "scale": constant(0.3)}
    yield {"tensors": several, "scale": constant(-7.0), "found_inf": constant(0.0)}
    yield {
        "tensors": [normal(9), constant([1.0, float("inf")])],
        "scale": constant(0.5),
        "found_inf": constant(0.0),
        "_label": "infinite",
    }


@multi_tensor_scale.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    tensors = [normal(*shape) for shape in benchmark_shapes(device)]
    yield {"tensors": tensors, "scale": constant(-1.0)}
