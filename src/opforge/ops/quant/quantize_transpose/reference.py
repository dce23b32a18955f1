import torch

from ..scales import both_layouts, widened


def quantize_transpose(
    x: torch.Tensor,
    y: torch.Tensor | None,
    z: torch.Tensor | None,
    axis: int,
    dtype: torch.dtype,
    copies: str,
    headroom: float,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
    joined = torch.cat([each for each in (x, y, z) if each is not None], axis)
    return both_layouts(widened(joined), dtype, copies, headroom)
