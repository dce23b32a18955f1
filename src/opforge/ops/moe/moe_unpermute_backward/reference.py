import torch

from ...index_checks import in_range


def moe_unpermute_backward(
    dy: torch.Tensor, rows: torch.Tensor, row_index: torch.Tensor, weights: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    dtype, count = torch.promote_types(rows.dtype, torch.float32), len(rows)
    # Invalid indices go to an added row of zeros.
    index = row_index.where(in_range("row_index", row_index, count), count)
    padded = torch.cat((rows, rows.new_zeros(1, rows.shape[1]))).to(dtype)
    grad = dy.to(dtype)[..., None, :].expand(*index.shape, -1)
    grad_weights = (grad * padded[index]).sum(-1)
    if weights is not None:
        grad = grad * weights[..., None].to(dtype)
    grad_rows = torch.zeros_like(padded).index_add(0, index.flatten(), grad.flatten(0, -2))
    return grad_rows[:count].to(rows.dtype), grad_weights.to(rows if weights is None else weights)
