"""What the references of decode_linear and decode_gated_linear share."""

from collections.abc import Sequence

import torch


def products(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    bias: torch.Tensor | None,
    scales: torch.Tensor | None,
) -> torch.Tensor:
    """x times each weight, side by side, in float32 or wider."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    sums = torch.cat([wide @ weight.to(wide.dtype).T for weight in weights], dim=1)
    if scales is not None:
        sums = sums * scales
    return sums if bias is None else sums + bias
