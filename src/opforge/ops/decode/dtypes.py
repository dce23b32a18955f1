"""The dtypes that models decode in."""

from opforge import bfloat16, float16, float32

DTYPES = (float16, bfloat16, float32)
