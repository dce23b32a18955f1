import torch

from ..scales import encode, peak_of, widened


def quantize(
    x: torch.Tensor, dtype: torch.dtype, per_row: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    wide = widened(x)
    return encode(wide, peak_of(wide, per_row), dtype)
