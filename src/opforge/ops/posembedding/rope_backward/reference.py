import torch

from ..rope_torch import on_first_columns, quarter_turn


def rope_backward(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
    unsqueeze_dim: int,
    partial: bool,
) -> tuple[torch.Tensor, ...]:
    cos, sin = cos.unsqueeze(unsqueeze_dim - 4), sin.unsqueeze(unsqueeze_dim - 4)

    def rotate_back(x: torch.Tensor) -> torch.Tensor:
        return x * cos - quarter_turn(x * sin, interleaved)

    return tuple(on_first_columns(rotate_back, x, cos.shape[-1]) for x in (q, k))
