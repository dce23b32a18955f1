from opforge import (
    FLOATS,
    DType,
    Tensor,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    normal,
    operator,
    require,
)

ALL = (*FLOATS, float8_e4m3fn, float8_e5m2)


@operator(dtypes=ALL, autocast="none")
def cast(x: Tensor, dtype: DType = float16) -> Tensor:
    require(dtype in ALL, "dtype must be a floating-point type")
    return x.like(dtype=dtype)


@cast.backward("x")
def gradient(ops, grad, x):
    return ops.cast(grad, x.dtype)


@cast.samples
def samples():
    yield {"x": normal(33), "dtype": float8_e5m2, "_gradients": ()}
