from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, operator

from ..matrices import check, sample_cases


@operator(dtypes=FLOATS)
def rope_matrix_backward(dy: Tensor, matrix: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    """The gradient of rope_matrix for x: dy * cos + (dy * sin) @ matrix.T."""
    check(dy, matrix, sin, cos)
    return dy.like()


@rope_matrix_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    return sample_cases("dy")
