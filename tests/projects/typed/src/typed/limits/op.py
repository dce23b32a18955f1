from opforge import Tensor, bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, operator


@operator(dtypes=[float16, bfloat16, float8_e4m3fn, float8_e5m2])
def limits(x: Tensor) -> Tensor:
    """What std::numeric_limits says of x's dtype, in the order of describe.h."""
    return x.like([17], float32)
