from opforge import LaunchOnly, Tensor, float64, operator, require


@operator(dtypes=[float64])
def affine(
    x: Tensor,
    shift: Tensor,
    scale: LaunchOnly[float] = 1.0,
    terms: LaunchOnly[list[int]] = (),
    word: LaunchOnly[str | None] = None,
) -> Tensor:
    """scale * x + shift + sum(terms) + len(word). shift has no backward rule."""
    require(x.shape == shift.shape, "x and shift must have one shape")
    return x.like()


@affine.backward("x")
def gradient(ops, grad, scale):
    return ops.affine(grad, grad * 0, scale)
