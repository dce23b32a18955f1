"""What the plans of kernels that compute in float32 share."""

from opforge import Tensor, float64


def too_precise(x: Tensor) -> str | None:
    return "has no float64 variant" if x.dtype == float64 else None
