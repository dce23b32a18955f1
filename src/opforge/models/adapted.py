"""Layers that PEFT has given an adapter: a forward for them, and what the report says of them.

A module that is replaced runs the adapters on its linear layers itself, whenever they were added.
"""

from collections.abc import Collection
from typing import Any

from opforge.models.plans import Flag, Proof, own_forward
from opforge.models.projections import calls
from opforge.models.projections.layers import read
from opforge.models.traced import refuse_skipped
from opforge.models.tracing.program import Program

OPERATORS = (calls.LORA,)
ADDED_LATER = "it was added after accelerate, to a module that does not run it: accelerate again"
UNSUITED = "a call ran PEFT's own code, because its tensors or settings could not be fused"
COMPILED = "torch.compile has compiled PEFT's own code"


def prove_adapted(program: Program, module: Any, skip: Collection[str]) -> Proof:
    """The proof itself is made, and checked, as each call reads the layer."""
    refuse_skipped(OPERATORS, skip)
    return Proof(_forward, OPERATORS, Flag())


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and (out := calls.alone(module, args[0])) is not None:
        return out
    return own_forward(module, *args, **kwargs)


def why_not_fused(module: Any, reached: bool, skip: Collection[str]) -> str | None:
    """reached: whether it has our forward, or its parent's runs it."""
    if calls.LORA in skip:
        return f"skip names {calls.LORA}"
    if isinstance(layer := read(module), str):
        return layer
    return None if reached else ADDED_LATER
