"""Products and casts inside an autograd.Function, in as few passes and launches as can be."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.frameworks.torch import compat


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype is dtype else tensor.to(dtype)


def rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x if x.dtype is dtype else x.to(dtype)).reshape(-1, x.shape[-1])


def reshaped(out: Tensor, like: torch.Size) -> Tensor:
    """With those leading sizes. A view that a Function returns could not be edited in place."""
    result: Tensor = compat.untracked_view(out, (*like[:-1], out.shape[1]))
    return result


def rounded(
    stacked: Sequence[Any], apart: Sequence[Any], like: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """In its dtype, by one launch: some matrices as the rows of one, and others apart."""
    if all(each.dtype is like.dtype for each in (*stacked, *apart)):
        return stacked[0] if len(stacked) == 1 else torch.cat(list(stacked)), list(apart)
    heights = [each.shape[0] for each in stacked]
    whole = like.new_empty((sum(heights), stacked[0].shape[1]))
    others = [like.new_empty(each.shape) for each in apart]
    compat.copy_each([*pieces(whole, heights, 0), *others], [*stacked, *apart])
    return whole, others


def pieces(matrix: Tensor, sizes: list[int], axis: int) -> Sequence[Tensor]:
    return (matrix,) if len(sizes) == 1 else matrix.split_with_sizes(sizes, axis)


def gradient(grad: Tensor, x: Tensor, wanted: torch.dtype) -> Tensor:
    """grad.T @ x, for a weight of this dtype. Autograd casts it where the product cannot."""
    if wanted is torch.float32 and x.dtype is not wanted and x.is_cuda and not torch.version.hip:
        return torch.mm(grad.t(), x, out_dtype=wanted)
    return torch.mm(grad.t(), x)


def differentiate(
    function: Callable[..., Sequence[Tensor]],
    tensors: Sequence[Any],
    needs: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients of the tensors that need one, for create_graph=True."""
    # Aliases keep two of them apart when they are one tensor, or one derives from the other.
    pairs = zip(tensors, needs, strict=True)
    aliases = [each.view_as(each).requires_grad_() if need else each for each, need in pairs]
    wanted = [each for each, need in zip(aliases, needs, strict=True) if need]
    used = [pair for pair in zip(function(*aliases), grads, strict=True) if pair[1] is not None]
    outs, given = zip(*used, strict=True)
    found = iter(torch.autograd.grad(outs, wanted, given, create_graph=True, allow_unused=True))
    return [next(found) if need else None for need in needs]
