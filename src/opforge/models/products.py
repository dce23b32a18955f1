"""The seam at which other arithmetic, such as FP8, takes over the products of linear layers."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

ATTRIBUTE = "_opforge_products"
"""Where a torch.nn.Linear holds its Products, in its __dict__. Most have none."""


class Products(Protocol):
    """Differentiable functions, which give None for a call that is to run as usual.

    x is [..., in]. The weights and biases are the layers' own, and autocast may be on.
    """

    def linears(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> Sequence[Tensor] | None:
        """The results of one layer, or of several that read x, as the queries, keys and values."""

    def mlp(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], kind: str
    ) -> Tensor | None:
        """down(activation(gate(x)) * up(x)), given the layers in the order gate, up, down.

        kind is "silu", or GELU's approximation: "tanh" or "none".
        """
