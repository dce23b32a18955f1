"""How Triton kernels are shaped for an Ascend 910B.

A program's tiles, doubled for overlap, must fit the 192 KiB buffer of a vector core, and a grid may
hold 65,535 programs. So a few programs each loop over small tiles. The sizes in these kernels are
ones for which Huawei's compiler can plan that buffer; none was tuned on a device.
"""

from opforge import Tensor

from .single_precision import too_precise

PROGRAMS = 240
"""A multiple of 40 and of 48, so that the vector cores of either kind of 910B end together."""


def grid(tiles: int) -> tuple[int]:
    return (min(tiles, PROGRAMS),)


def why_not(x: Tensor, max_width: int | None = None) -> str | None:
    if reason := too_precise(x):
        return reason
    too_wide = max_width is not None and x.shape[-1] > max_width
    return f"holds rows of at most {max_width}" if too_wide else None
