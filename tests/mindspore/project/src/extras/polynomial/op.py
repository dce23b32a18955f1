from opforge import Tensor, float32, operator


@operator(dtypes=[float32], permuted="out")
def polynomial(x: Tensor, factors: tuple[float, ...] = (2.0, -1.0), turned: bool = False) -> Tensor:
    return x.like(dim_order=(1, 0) if turned else x.dim_order)
