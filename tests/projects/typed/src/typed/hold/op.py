from opforge import Overwritten, Tensor, int32, operator


@operator(dtypes=[int32])
def hold(flag: Overwritten[Tensor], cycles: int) -> None:
    """Sets the flag, lets the next kernel start, idles, and clears the flag."""
