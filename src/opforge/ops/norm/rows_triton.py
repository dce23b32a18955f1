"""What the Triton kernels of rms_norm and its backward share."""

import triton
import triton.language as tl


@triton.jit
def inverse_rms(row: tl.tensor, hidden: int, eps: float) -> tl.tensor:
    """1 / sqrt(mean(row ** 2) + eps), for a row that is padded with zeros."""
    square = tl.sum(row * row) / hidden + eps
    # A GPU's rsqrt takes a subnormal number for zero.
    lift = tl.where(square < 1e-30, 65536.0, 1.0)
    return tl.rsqrt(square * lift * lift) * lift


def warps_for(block: int) -> int:
    return min(max(block // 512, 1), 16)
