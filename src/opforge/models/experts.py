"""The experts of a mixture, where transformers declares that any implementation may serve.

Their own loop depends on the data, so it cannot be traced. Instead transformers marks such a class
with use_experts_implementation, whose flags say all that it computes.
"""

import inspect
import sys
from collections.abc import Collection
from typing import Any

import torch

from opforge import ops
from opforge.models.patterns.fusion import fits
from opforge.models.plans import Flag, Proof
from opforge.models.traced import Skipped, prove_function, refuse_skipped
from opforge.models.tracing import origins
from opforge.models.tracing.graph import Unproved
from opforge.models.tracing.program import Program

_MOE = "transformers.integrations.moe"
_KNOWN_FLAGS = ("has_bias", "has_gate", "is_concatenated", "is_transposed")
_EQUIVALENT = ("eager", "auto", "grouped_mm", "batched_mm", None)
"""The implementations that differ only in speed. Another one is the user's choice."""


def are_experts(module: Any) -> bool:
    return _MOE in sys.modules and all(flag in module.__dict__ for flag in _KNOWN_FLAGS)


def prove_experts(program: Program, module: Any, skip: Collection[str]) -> Proof:
    _require_stock(program, module)
    declined, gate = Flag(), None
    if module.has_gate and "_apply_gate" not in module.__dict__:
        function = type(module)._apply_gate
        try:
            with program.trial() as guards:
                program.require("'_apply_gate' not in self.__dict__")
                program.pin("type(self)._apply_gate", function)
                gate = prove_function(program, function, module, skip, declined)
        except Skipped:
            raise
        except Unproved:
            pass  # Its own gate runs between our products.
        program.guards |= guards
    operators = (
        "moe_permute",
        "grouped_matmul",
        *(gate.operators if gate else ()),
        "moe_unpermute",
    )
    refuse_skipped(operators, skip)
    stock = type(module).forward
    signature = inspect.signature(stock)

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = signature.bind(self, *args, **kwargs).args[1:] if kwargs else args
        first = self.gate_up_proj if self.has_gate else self.up_proj
        if len(inputs) == 3 and all(map(_is_local, (inputs[0], inputs[2], first, self.down_proj))):
            return _experts(self, gate, *inputs)
        declined.set()
        return stock(self, *args, **kwargs)

    return Proof(forward, operators, declined)


def _require_stock(program: Program, module: Any) -> None:
    moe, forward = sys.modules[_MOE], type(module).forward
    if getattr(forward, "__globals__", None) is not vars(moe):
        raise Unproved("has a forward from outside transformers")
    chosen = module.config._experts_implementation
    program.pin("self.config._experts_implementation", chosen)
    if chosen not in _EQUIVALENT:
        raise Unproved(f"is set to the experts implementation {chosen!r}")
    origins.require_unpatched(program, forward)
    if chosen not in ("eager", None):
        function = moe.ALL_EXPERTS_FUNCTIONS[chosen]
        program.pin(f"{program.name(moe)}.ALL_EXPERTS_FUNCTIONS[{chosen!r}]", function)
        origins.require_unpatched(program, function)
    for name, flag in inspect.signature(moe.use_experts_implementation).parameters.items():
        if name in module.__dict__:
            program.pin(f"self.{name}", getattr(module, name))
            if name not in _KNOWN_FLAGS and getattr(module, name) != flag.default:
                raise Unproved(f"sets {name}")


def _is_local(tensor: Any) -> bool:
    return fits(tensor) and not hasattr(type(tensor), "placements")


def _experts(module: Any, gate: Proof | None, x: Any, expert_ids: Any, weights: Any) -> Any:
    # Under expert parallelism, the id after the last marks a choice that another rank serves.
    # Its rows come last and belong to no group, so they give zeros.
    count = module.num_experts
    rows, row_index, offsets = ops.moe_permute(x, expert_ids, count + 1)
    offsets, owners = offsets[:count], None
    if module.has_bias:
        places = torch.arange(len(rows), dtype=offsets.dtype, device=offsets.device)
        owners = torch.searchsorted(offsets[:-1], places, right=True)

    def product(rows: Any, name: str) -> Any:
        weight = getattr(module, name)
        rows = ops.grouped_matmul(rows, weight if module.is_transposed else weight.mT, offsets)
        return rows if owners is None else rows + getattr(module, f"{name}_bias")[owners]

    if not module.has_gate:
        rows = module.act_fn(product(rows, "up_proj"))
    elif gate is None:
        rows = module._apply_gate(product(rows, "gate_up_proj"))
    else:
        rows = gate.forward(module, product(rows, "gate_up_proj"))
    return ops.moe_unpermute(product(rows, "down_proj"), row_index, weights).to(x.dtype)
