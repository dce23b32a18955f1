"""How a layer's backward pass gets its input again, without that having been kept."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opforge import ops
from opforge.frameworks.torch import compat
from opforge.runtime import registry, scope


class Recipe(NamedTuple):
    """function(*tensors) gives a tensor's values."""

    function: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]


_recipes = WeakIdKeyDictionary()


def note_rms_norm(out: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> None:
    """Say that out is rms_norm(x, weight, *settings), if an adapter may come to read it."""
    if torch.compiler.is_compiling() or weight.requires_grad or not out.requires_grad:
        return

    def again(x: Tensor, weight: Tensor) -> Any:
        return ops.rms_norm(x, weight, *settings)

    if torch.distributed.is_available() and torch.distributed.is_initialized():
        weight = weight.clone()  # FSDP may free it when the norm returns.
    _recipes[out] = Recipe(again, (x, weight)), _state(out, x)  # The norm keeps x anyway.


def _state(out: Tensor, x: Tensor) -> tuple[object, ...]:
    """A recipe holds until either is edited, and only inside the checkpointed region that made it.

    A region that starts after the norm may be repeated on a copy of out, which has no recipe, and
    it must save the same tensors both times.
    """
    return compat.version(out), compat.version(x), compat.saving_context()


def recipe_for(x: Tensor) -> Recipe:
    """From what is kept anyway if possible, and else from x itself."""
    if torch.is_grad_enabled() and (noted := _recipes.get(x)):
        recipe, state = noted
        if state == _state(x, recipe.tensors[0]):
            return recipe  # type: ignore[no-any-return]
    return as_it_is(x)


def as_it_is(x: Tensor) -> Recipe:
    return Recipe(lambda same: same, (x,))


def unneeded(x: Tensor) -> Recipe:
    """For frozen layers, whose gradients depend only on the shape of x."""
    shape, dtype, device = x.shape, x.dtype, x.device
    return Recipe(lambda: torch.zeros(shape, dtype=dtype, device=device), ())


def gate(gate: Tensor, up: Tensor, kind: str) -> Any:
    return ops.swiglu(gate, up) if kind == "silu" else ops.geglu(gate, up, kind)


def gate_gradients(dy: Tensor, gate: Tensor, up: Tensor, kind: str, with_output: bool) -> Any:
    """The gradients of gate and up; and the gate's output, if that is wanted and costs no pass."""
    if kind != "silu":
        return *ops.geglu_backward(dy, gate, up, kind), None
    if with_output and may_absorb("swiglu", gate):
        return ops.swiglu_recompute_backward(dy, gate, up)
    return *ops.swiglu_backward(dy, gate, up), None


def may_absorb(operator: str, x: Tensor) -> bool:
    """Whether a larger operator may do this one's work.

    Not where it may have no kernel, nor if a plugin or a policy has a choice for this one.
    """
    added = (addition.name for addition in registry.additions)
    chosen = (*added, *dict(scope.current.get().policy.per_op))
    family = rf"(.*::)?(add_)?{operator}(_recompute)?(_backward)?"
    return (x.is_cuda or x.is_cpu) and not any(re.fullmatch(family, name) for name in chosen)
