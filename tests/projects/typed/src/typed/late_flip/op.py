from opforge import Tensor, float32, int32, operator


@operator(dtypes=[float32], outputs=["out", "early"])
def late_flip(x: Tensor, overlap: bool, delay: int = 0) -> tuple[Tensor, Tensor]:
    """x reversed, by way of shared memory, behind a kernel that idles for `delay` cycles.

    early says whether the second kernel started while the first was still running.
    """
    return x.like(), x.like([], int32)
