"""An operator under test, and ways to call it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from opforge.contract import Contract
from opforge.frameworks.package import present
from opforge.frameworks.torch.binding import Binding
from opforge.frameworks.torch.devices import place_of
from opforge.project.model import Project
from opforge.quality.lists import itemwise, tensors_in
from opforge.runtime import registry, scope
from opforge.runtime.implementations import Implementation
from opforge.runtime.plugins import load_plugins
from opforge.runtime.policy import Policy

Outputs = Callable[..., tuple[torch.Tensor, ...]]


@dataclass(frozen=True)
class Subject:
    operator: registry.Operator
    module: ModuleType
    device: torch.device

    @property
    def contract(self) -> Contract:
        return self.operator.folder.contract

    def implementations(self) -> list[Implementation]:
        """Those that are meant for the device."""
        device = place_of(self.device).device
        return [each for each in self.operator.implementations() if not each.why_not_on(device)]

    def positional(self, function: Callable[..., Any]) -> Outputs:
        """A function with the operator's parameters, taking them in order and giving a tuple."""
        contract = self.contract
        return lambda *args: contract.as_outputs(contract.invoke(function, args))

    @property
    def function(self) -> Callable[..., Any]:
        """The operator as users call it, less any front."""
        binding: Binding = getattr(self.module, self.operator.name)._opforge_binding
        return binding.direct  # type: ignore[no-any-return]


def subjects(project: Project, names: Sequence[str], device: torch.device) -> list[Subject]:
    chosen = project.select(names)
    operators = registry.enrol(project)
    load_plugins()
    module = present(project, operators)
    return [Subject(operators[folder.name], module, device) for folder in chosen]


def preferring(implementation: Implementation) -> contextlib.AbstractContextManager[None]:
    """Put one implementation first, in the backward pass too, whatever the environment says."""
    return scope.following(Policy(prefer=(implementation.id,)))


def with_gradients(args: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    def leaf(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().requires_grad_()

    return [itemwise(leaf, arg) if i in indices else arg for i, arg in enumerate(args)]


def differentiable(contract: Contract, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in tensors_in(outputs[: len(contract.returned)]) if each.requires_grad]
