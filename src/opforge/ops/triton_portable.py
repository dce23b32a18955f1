"""Loops and products that work on each of Triton's back ends, and in its interpreter."""

import os
from typing import Any

import torch
import triton
import triton.language as tl

MAX_STAGES = 2 if torch.version.hip else 5
"""Of a pipelined loop. Deeper ones outgrow the 64 KB of shared memory that ROCm devices have."""

if os.environ.get("TRITON_INTERPRET") == "1":  # triton-ascend 3.2 has no triton.knobs.

    def steps(*bounds: Any, num_stages: int | None = None) -> range:
        # The interpreter holds a scalar as an array, which NumPy 2.4 no longer takes for an int.
        return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))

    def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
        # The interpreter would multiply bfloat16's bits as integers.
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)

else:
    steps = tl.range  # triton-ascend 3.2 takes it only as an attribute of this module.

    @triton.jit
    def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
        """total + a @ b, with a rounded to b's dtype and float32 at its full precision."""
        return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
