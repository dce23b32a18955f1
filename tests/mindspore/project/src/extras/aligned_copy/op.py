from opforge import Tensor, float32, operator


@operator(dtypes=[float32])
def aligned_copy(x: Tensor) -> Tensor:
    """A copy, by a kernel that needs 64-byte alignment."""
    return x.like()
