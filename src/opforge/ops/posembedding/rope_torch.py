"""What the references of rope and its backward share."""

from collections.abc import Callable

import torch


def quarter_turn(x: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """Each pair (a, b) becomes (-b, a)."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def on_first_columns(
    function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, count: int
) -> torch.Tensor:
    """function of the first `count` columns of x, followed by the others as they are."""
    if count == x.shape[-1]:
        return function(x)
    return torch.cat((function(x[..., :count]), x[..., count:]), dim=-1)
