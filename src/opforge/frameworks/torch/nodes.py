"""The base class of opforge's nodes in the autograd graph."""

from collections.abc import Callable
from typing import Any

import torch

from opforge.frameworks.torch import compat


class Function(compat.Function):  # type: ignore[misc]
    """An autograd.Function with a cheaper apply, whose backward pass compiled autograd calls as is.

    Dynamo would break its graph at every few lines of ours, and compile each piece.
    """

    def __init_subclass__(cls) -> None:
        cls.backward = staticmethod(_untraced(cls.backward))


def _untraced(backward: Callable[..., Any]) -> Callable[..., Any]:
    def run(ctx: Any, *grads: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Only then, since this imports Dynamo.
            return torch.compiler.disable(backward)(ctx, *grads)
        return backward(ctx, *grads)

    return run


class _Last(Function):
    @staticmethod
    def forward(ctx: Any, blank: torch.Tensor, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


def blank(like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """What a node returns in place of a result that it leaves to `filled`."""
    return like.new_empty_strided(shape, (0,) * len(shape), dtype=dtype)


def filled(blank: torch.Tensor, compute: Callable[[], torch.Tensor]) -> Any:
    """The result that `blank` stands for, from a node of its own that saves nothing.

    Gradient checkpointing stops at the last tensor that is saved. It thus skips a layer's last
    product, as it does that of a torch.nn.Linear.
    """
    return _Last.apply(blank, compute)
