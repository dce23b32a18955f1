"""The three matrix products of linear layers that read one input: the seam for other arithmetic.

Every tensor here is a matrix of one dtype, with autocast off. x is [tokens, in], each weight is
[out, in], and each result or its gradient is [tokens, out].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Kept = Sequence[Tensor | None]

ATTRIBUTE = "_opforge_products"
"""Where a torch.nn.Linear holds its Products, if they are not the usual ones."""


class Products:
    """In the tensors' own dtype. It holds no state: what the backward pass needs goes in `kept`."""

    needs_input = True
    """Whether weight_gradients reads x. If not, x is neither kept nor computed again for it."""

    def forward(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        onto: Sequence[Tensor | None],
        needs_input_gradient: bool,
        needs_weight_gradients: bool,
    ) -> tuple[Sequence[Tensor], Kept]:
        """onto + x @ weight.T for each weight, and what to keep.

        Each of onto is None, a bias [out], or a matrix that may be overwritten.
        """
        return [product(x, w.T, start) for w, start in zip(weights, onto, strict=True)], ()

    def prepare(self, grads: Sequence[Tensor], kept: Kept) -> Any:
        """The results' gradients, in the form that both methods below are given."""
        return grads

    def input_gradient(
        self, grads: Any, weights: Sequence[Tensor], kept: Kept, onto: Tensor | None
    ) -> Tensor:
        """onto + the sum of grad @ weight. onto may be overwritten."""
        for grad, weight in zip(grads, weights, strict=True):
            onto = product(grad, weight, onto)
        assert onto is not None
        return onto

    def weight_gradients(
        self, grads: Any, x: Any, kept: Kept, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """grad.T @ x for each weight that needs it."""
        return [grad.T @ x if need else None for grad, need in zip(grads, needed, strict=True)]


USUAL = Products()


def products_of(linear: torch.nn.Module) -> Products:
    products: Products = vars(linear).get(ATTRIBUTE, USUAL)
    return products


def product(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """onto + a @ b. The product adds to a matrix in place, so the sum takes no pass of its own."""
    if onto is None:
        return a @ b
    if onto.ndim == 1 or torch.is_grad_enabled():
        return torch.addmm(onto, a, b)
    return torch.addmm(onto, a, b, out=onto)  # FlopCounterMode does not count addmm_.
