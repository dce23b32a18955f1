"""Loops and products that mean the same compiled and in Triton's interpreter."""

from typing import Any

import triton
import triton.language as tl

if triton.knobs.runtime.interpret:

    def steps(*bounds: Any) -> range:
        # The interpreter holds a scalar as an array, which NumPy 2.4 no longer takes for an int.
        return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))

    def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
        # The interpreter would multiply bfloat16's bits as integers.
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)

else:
    steps = tl.range

    @triton.jit
    def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
        """total + a @ b, with a rounded to b's dtype and float32 at its full precision."""
        return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
