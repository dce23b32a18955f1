"""Backward rules: plain functions that ask for what they need by parameter name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opforge.errors import Error


def gradient_names(outputs: Sequence[str]) -> tuple[str, ...]:
    """What a rule calls the gradient of each output."""
    return ("grad",) if len(outputs) == 1 else tuple(f"grad_{name}" for name in outputs)


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    targets: tuple[str, ...]
    """The arguments whose gradients it returns, in order."""
    uses: tuple[str, ...]
    """Its parameters. Only the tensors named here are kept for the backward pass."""
    gives_one_list: bool
    """Whether its only target is a list, whose gradients it returns as one."""

    def apply(self, values: Mapping[str, Any]) -> dict[str, Any]:
        result = self.function(*[values[name] for name in self.uses])
        several = isinstance(result, tuple | list) and not self.gives_one_list
        gradients = result if several else (result,)
        if len(gradients) != len(self.targets):
            raise Error(
                f"the backward rule {self.function.__name__} returned the wrong number of values",
                needs=f"one gradient for each of {', '.join(self.targets)}",
                found=str(len(gradients)),
            )
        return dict(zip(self.targets, gradients, strict=True))
