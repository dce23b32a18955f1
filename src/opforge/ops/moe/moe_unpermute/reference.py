import torch

from ...index_checks import in_range


def moe_unpermute(
    rows: torch.Tensor, row_index: torch.Tensor, weights: torch.Tensor | None
) -> torch.Tensor:
    valid = in_range("row_index", row_index, len(rows))
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    # Invalid indices go to an added row of zeros.
    # Not by pad, which in PyTorch 2.9 refuses rows of no columns.
    chosen = torch.cat((wide, wide.new_zeros(1, wide.shape[1])))[row_index.where(valid, len(rows))]
    if weights is not None:
        chosen = chosen * weights[..., None].to(wide.dtype)
    return chosen.sum(-2).to(rows.dtype)
