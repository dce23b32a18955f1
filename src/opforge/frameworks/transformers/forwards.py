"""The forwards in such a pickle. Each now proves what its module computes, as a new one does."""

from typing import Any

import torch

from opforge.models.parts import Part, run
from opforge.models.planner import Planner
from opforge.models.plans import own_forward

PART = "_opforge_part"


def forward(family: object, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if PART not in module.__dict__:
        if torch.compiler.is_dynamo_compiling():
            return own_forward(module, *args, **kwargs)
        setattr(module, PART, Part(Planner()))
    return run(getattr(module, PART), module, *args, **kwargs)


vars(forward)["opforge_forward"] = True
norm = mlp = attention = layer = router = experts = head = forward
