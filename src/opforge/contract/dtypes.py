"""Element types, named as PyTorch names them and numbered as DLPack numbers them."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    code: int
    bits: int

    def __repr__(self) -> str:
        return self.name

    @property
    def is_floating(self) -> bool:
        return "float" in self.name


bool_ = DType("bool", 6, 8)
uint8 = DType("uint8", 1, 8)
int8 = DType("int8", 0, 8)
int16 = DType("int16", 0, 16)
int32 = DType("int32", 0, 32)
int64 = DType("int64", 0, 64)
float8_e4m3fn = DType("float8_e4m3fn", 10, 8)
float8_e5m2 = DType("float8_e5m2", 12, 8)
float16 = DType("float16", 2, 16)
bfloat16 = DType("bfloat16", 4, 16)
float32 = DType("float32", 2, 32)
float64 = DType("float64", 2, 64)
complex64 = DType("complex64", 5, 64)
complex128 = DType("complex128", 5, 128)

FLOATS = (float32, float16, bfloat16, float64)
INTEGERS = (int32, int64)

BY_NAME = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}
