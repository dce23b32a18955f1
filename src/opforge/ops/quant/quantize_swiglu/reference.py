import torch

from ..scales import both_layouts, widened


def quantize_swiglu(
    gate: torch.Tensor,
    up: torch.Tensor,
    dy: torch.Tensor | None,
    dtype: torch.dtype,
    copies: str,
    headroom: float,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
    gate, up = widened(gate), widened(up)
    opening = gate.sigmoid()
    if dy is None:
        return both_layouts(gate * opening * up, dtype, copies, headroom)
    dy, slope = widened(dy), opening + gate * opening * (1 - opening)
    gradients = torch.cat([dy * slope * up, dy * (gate * opening)], 1)
    return both_layouts(gradients, dtype, copies, headroom)
