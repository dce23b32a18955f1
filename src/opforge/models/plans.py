"""What is to run in place of a module's forward, and for as long as what holds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch


class Flag:
    """Set by calling `set`, which torch.compile does once as it traces."""

    def __init__(self) -> None:
        self.value = False

        def set_value() -> bool:
            self.value = True
            return True

        self.set = torch.compiler.assume_constant_result(set_value)


def own_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


@dataclass(frozen=True, eq=False)
class Proof:
    """A function that computes what the module's forward does, with these operators."""

    forward: Callable[..., Any]
    operators: tuple[str, ...]
    declined: Flag
    """Whether a call ran the module's own code, because its tensors do not suit an operator."""
    used: Flag | None = None
    """Whether any call has reached the operators, where not every call does."""
    unused: str = ""
    """What it means if none has."""
    absorbed: tuple[str, ...] = ()
    """The children whose work it does without calling them."""
    projections: tuple[str, ...] = ()
    """The linear layers among its children that it runs itself, with any adapters on them."""


@dataclass(frozen=True, eq=False)
class Plan:
    """Shared by the modules of one class for which it holds, as the layers of a model."""

    holds: Callable[[Any], bool]
    proof: Proof | None = None
    reason: str = ""
    """Why there is no proof."""
    expected: bool = False
    """Whether a user would expect this module to be replaced, and so want that reason."""
    compiled: Flag = field(default_factory=Flag)

    def __deepcopy__(self, memo: Any) -> "Plan":
        return self


def always(module: Any) -> bool:
    return True


def never(module: Any) -> bool:
    return False
