"""Whether a call of a module is just the product with its weight."""

from typing import Any

import torch

from opforge.frameworks.torch import compat
from opforge.models.tracing.origins import comes_from, is_unobserved

# None if something had patched it before this module was imported.
_FORWARD = torch.nn.Linear.forward if comes_from(torch.nn.Linear.forward, "torch") else None


def is_plain_linear(module: Any) -> bool:
    return (
        type(module) is torch.nn.Linear
        and torch.nn.Linear.forward is _FORWARD
        and torch.nn.functional.linear is compat.builtin_linear
        and is_unobserved(module)
    )
