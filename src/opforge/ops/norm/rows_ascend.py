"""What the Ascend Triton kernels of rms_norm and its backward share: tiles of whole rows."""

import triton
import triton.language as tl


@triton.jit
def inverse_rms(tile: tl.tensor, hidden: int, eps: float) -> tl.tensor:
    return 1 / tl.sqrt(tl.sum(tile * tile, 1)[:, None] / hidden + eps)


def tile_shape(hidden: int, elements: int) -> tuple[int, int]:
    columns = max(triton.next_power_of_2(hidden), 64)  # A vector instruction takes 64 floats.
    return max(elements // columns, 1), columns
