"""The calls that hopper_triton takes. Every machine imports this, so it needs no Triton."""

import torch

from opforge import Tensor

from . import grouped_mm

ROWS, COLUMNS, DEPTH = 128, 256, 64
"""Of a tile. Those of the weight's gradient are ROWS by ROWS."""


def why_not(x: Tensor, other: Tensor, groups: int, multiples: tuple[int, int]) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability()[0] != 9:
        return "needs compute capability 9"
    if x.shape[1] % multiples[0] or other.shape[-1] % multiples[1]:
        return "needs K to be a multiple of {}, and N of {}".format(*multiples)
    if x.shape[0] > 2**30 or groups * max(x.shape[1], other.shape[-1]) > 2**30:
        return "takes at most 2**30 rows of x, and of all the weights together"
    return grouped_mm.why_not([x, other], groups)
