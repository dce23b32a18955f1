from opforge import Tensor, int32, operator


@operator(dtypes=[int32])
def peek(flag: Tensor) -> Tensor:
    """The flag before and after waiting for the kernel ahead, in a launch that may overlap."""
    return flag.like([2])
