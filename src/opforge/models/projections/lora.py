"""The low-rank terms of layers that read one input, forward and backward.

A term is summed with the base product inside a matrix product, so the sum takes no pass over memory
and is rounded once. Adding B @ A to the weight would be cheaper still, but in 16 bits it would
round away an update that is small beside the weight and yet large beside the output.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opforge import ops
from opforge.frameworks.package import choice
from opforge.frameworks.torch import compat
from opforge.models.projections import matrices
from opforge.models.projections.layers import Layer
from opforge.runtime import scope


@dataclass
class Branch:
    """Adapters whose A's are one matrix, since they have the same input and scaling."""

    scaling: float
    dropout: float
    members: list[int] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    random_state: Tensor | None = None

    def forward(self, x: Tensor, layers: Sequence[Layer], terms: list[Any]) -> list[Tensor]:
        """Add each member's term to those of its result. Gives what the backward pass needs."""
        own = [layers[index] for index in self.members]
        if self.dropout:
            self.random_state = _random_state(x.device)
            x = torch.native_dropout(x, self.dropout, True)[0]
        low, a, bs = down(x, [each.a for each in own], [each.b for each in own], self.scaling)
        for index, columns, b in zip(self.members, self.columns(low), bs, strict=True):
            terms[index].insert(0, (columns, b.t()))
        return [low, a, *bs]

    def columns(self, low: Tensor) -> Sequence[Tensor]:
        return matrices.pieces(low, self.ranks, 1)

    def dropped_again(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What dropout gave in the forward pass, and its mask."""
        now = _random_state(x.device)
        try:
            _set_random_state(self.random_state, x.device)
            return torch.native_dropout(x, self.dropout, True)
        finally:
            _set_random_state(now, x.device)

    def low_gradient(self, grads: Sequence[Tensor | None], kept: Sequence[Tensor]) -> Tensor:
        """The gradient of x @ A.T, [tokens, ranks]."""
        low, _, *bs = kept
        result = torch.empty_like(low)
        for index, columns, b in zip(self.members, self.columns(result), bs, strict=True):
            if (grad := grads[index]) is None:
                columns.zero_()
            else:
                _scaled_product(grad, b, self.scaling, columns)
        return result

    def through_mask(self, grad: Tensor, mask: Tensor, onto: Tensor | None) -> Any:
        """onto + the gradient of dropout's input. onto is overwritten."""
        scale = 1 / (1 - self.dropout)
        if onto is None:
            return torch.ops.aten.native_dropout_backward(grad, mask, scale)
        return onto.addcmul_(grad, mask, value=scale)


def down(
    x: Tensor, a: Sequence[Any], b: Sequence[Any], scale: float
) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
    """scale * x @ A.T, where A is all of a; then A and each of b, in the dtype of x."""
    kinds = {(each.shape[0], each.dtype) for each in a}
    kinds |= {(each.shape[1], each.dtype) for each in b}
    if len(kinds) == 1 and not compat.dispatch_mode_active():
        call = x.device, x.dtype, x.shape[1], *kinds.pop(), len(a), len(b)
        if has_kernel(*call, scope.current.get().policy_key):
            low, stacked_a, stacked_b = ops.lora_down(x, a, b, scale)
            return low, stacked_a, matrices.pieces(stacked_b, [each.shape[0] for each in b], 0)
    stacked_a, rounded = matrices.rounded(a, b, x)
    low = x.new_empty((x.shape[0], stacked_a.shape[0]))
    return _scaled_product(x, stacked_a.t(), scale, low), stacked_a, rounded


@functools.lru_cache(256)
def has_kernel(
    device: torch.device,
    dtype: torch.dtype,
    width: int,
    rank: int,
    of_factors: torch.dtype,
    a_count: int,
    b_count: int,
    policy: bytes,
) -> bool:
    """lora_down saves the host's time, but reads x again for every 48 ranks."""
    if device.type != "cuda" or rank * a_count > 96:
        return False
    x = torch.empty(1, width, dtype=dtype, device=device)
    a = x.new_empty((rank, width), dtype=of_factors)
    return choice(ops.lora_down, x, [a] * a_count, [a.view(width, rank)] * b_count) == "vendor.cuda"


def branches_of(layers: Sequence[Layer]) -> list[Branch]:
    branches: list[Branch] = []
    for index, layer in enumerate(layers):
        if layer.a is None:
            continue
        last = branches[-1] if branches else None
        if last is None or last.dropout or layer.dropout or last.scaling != layer.scaling:
            branches.append(Branch(layer.scaling, layer.dropout))
        branches[-1].members.append(index)
        branches[-1].ranks.append(layer.a.shape[0])
    return branches


def shares(branches: Sequence[Branch], kept: Sequence[Tensor]) -> list[list[Tensor]]:
    """What each branch's forward gave, from all of that in one list."""
    items = iter(kept)
    return [list(itertools.islice(items, 2 + len(branch.members))) for branch in branches]


def _scaled_product(a: Tensor, b: Tensor, scale: float, out: Tensor) -> Tensor:
    return torch.addmm(out, a, b, beta=0, alpha=scale, out=out)


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]


def _set_random_state(state: Any, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
