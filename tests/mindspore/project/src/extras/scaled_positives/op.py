from opforge import Tensor, at_most, float32, operator


@operator(dtypes=[float32], outputs=("out", "ranks"), bounded=["out"], saved=["ranks"])
def scaled_positives(x: Tensor, surplus: int = 0) -> tuple[Tensor, Tensor]:
    """Twice each element above zero. It reports `surplus` more than it wrote."""
    return x.like([at_most(max(x.shape[0], 1))]), x.like()


@scaled_positives.backward("x")
def gradient(grad, out, ranks):
    """Not the derivative: it shows what a rule is given."""
    return ranks + (grad * out).sum() + 100 * out.shape[0]
