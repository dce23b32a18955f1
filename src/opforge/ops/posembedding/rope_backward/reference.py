import torch

from ..rope_torch import quarter_turn


def rope_backward(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
    unsqueeze_dim: int,
) -> tuple[torch.Tensor, ...]:
    cos, sin = cos.unsqueeze(unsqueeze_dim - 4), sin.unsqueeze(unsqueeze_dim - 4)
    return tuple(x * cos - quarter_turn(x * sin, interleaved) for x in (q, k))
