"""Gradients: the contract's backward rules, and the differentiated reference for the rest."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from opforge.contract.backward import gradient_names
from opforge.errors import Error
from opforge.frameworks.torch.host import forward_mode_possible
from opforge.frameworks.torch.runners import as_result, as_tuple
from opforge.runtime import scope
from opforge.runtime.implementations import REFERENCE
from opforge.runtime.registry import Operator


class Gradients:
    """Differentiates one operator."""

    def __init__(self, operator: Operator, ops: ModuleType) -> None:
        self._operator = operator
        self._contract = contract = operator.folder.contract
        self._ops = ops
        self._grad_names = gradient_names(contract.returned)
        self._saved_count = len(contract.outputs) - len(contract.returned)
        self._ruled = {target for rule in contract.rules for target in rule.targets}
        self._kept: dict[tuple[bool, ...], tuple[list[int], list[int]]] = {}
        # The plain Function's apply costs microseconds more, and refuses to run under torch.func.
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self._node: Any = type(contract.name, (_SingleLevelFunction,), methods)

    def needed(self, args: Sequence[Any]) -> bool:
        return torch.is_grad_enabled() and any(
            args[index] is not None and args[index].requires_grad
            for index in self._contract.tensors
        )

    def record(self, run: Callable[..., Any], *args: Any) -> Any:
        """Give run(*args), with a node in the autograd graph."""
        if self._contract.overwritten:
            raise Error(
                f"{self._contract.name} overwrites an argument, so it has no gradient",
                fix="call it under torch.no_grad(), or detach its arguments",
            )
        return self._node.apply(*args, run)

    def has_tangent(self, args: Sequence[Any]) -> bool:
        return forward_mode_possible() and any(
            args[index] is not None
            and forward_ad.unpack_dual(args[index], level=0).tangent is not None
            for index in self._contract.tensors
        )

    def run_reference(self, args: Sequence[Any], purpose: str) -> tuple[torch.Tensor, ...]:
        """The reference's outputs, in a way that PyTorch can differentiate."""
        reference, name = self._operator.reference(), self._contract.name
        if reference is None:
            raise Error(
                f"{name} has no {purpose}", fix=f"add {self._operator.folder.path}/reference.py"
            )
        policy, package = scope.current.get().policy, self._operator.package
        if reason := policy.why_no_derivative(self._operator.own[-1]):
            raise Error(f"{name} has no {purpose} but through its reference", found=reason)
        outputs = as_tuple(self._contract.invoke(reference, args))
        if not torch._guards.detect_fake_mode(outputs):
            scope.current.get().record(scope.Record(name, package, REFERENCE))
        return outputs

    def through_reference(self, args: Sequence[Any], purpose: str) -> Any:
        """The call's result, made of PyTorch's own operators."""
        outputs = self.run_reference(args, purpose)
        return as_result(
            [output.clone(memory_format=torch.contiguous_format) for output in outputs]
        )

    def _forward(self, ctx: Any, *args: Any) -> Any:
        *values, run = args
        result = run(*values)
        values += as_tuple(result)
        if self._saved_count:
            ctx.mark_non_differentiable(*values[-self._saved_count :])
        tensors, scalars = self._keep(ctx.needs_input_grad)
        ctx.save_for_backward(*[values[index] for index in tensors])
        ctx.scalars = [values[index] for index in scalars]
        ctx.kept = tensors + scalars
        ctx.scope = scope.current.get()
        return result

    def _keep(self, needs_grad: tuple[bool, ...]) -> tuple[list[int], list[int]]:
        """Which tensors and scalars the backward pass uses, among the arguments and outputs."""
        if needs_grad not in self._kept:
            contract, needs = self._contract, self._needs(needs_grad)
            used = {
                name for rule in contract.rules if needs & set(rule.targets) for name in rule.uses
            }
            if needs - self._ruled:
                used.update(contract.names)
            kept = [i for i, name in enumerate(contract.names + contract.outputs) if name in used]
            tensors = [i for i in kept if i in contract.tensors or i >= len(contract.names)]
            self._kept[needs_grad] = tensors, [i for i in kept if i not in tensors]
        return self._kept[needs_grad]

    def _needs(self, needs_grad: tuple[bool, ...]) -> frozenset[str]:
        pairs = zip(self._contract.names, needs_grad, strict=False)
        return frozenset(name for name, needed in pairs if needed)

    def _backward(self, ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        contract, needs = self._contract, self._needs(ctx.needs_input_grad)
        names = contract.names + contract.outputs
        grads = grads[: len(contract.returned)]
        saved = (*ctx.saved_tensors, *ctx.scalars)
        values = {names[index]: value for index, value in zip(ctx.kept, saved, strict=True)}
        available = {"ops": self._ops, "needs": needs, **values}
        available.update(zip(self._grad_names, grads, strict=True))

        gradients: dict[str, Any] = {}
        with scope.resumed(ctx.scope):
            for rule in contract.rules:
                if not needs.isdisjoint(rule.targets):
                    gradients |= rule.apply(available)
            if unruled := sorted(needs - self._ruled):
                gradients |= self._differentiate_reference(values, unruled, grads)
        return (*[gradients[name] if name in needs else None for name in contract.names], None)

    def _differentiate_reference(
        self, values: dict[str, Any], targets: list[str], grads: Sequence[torch.Tensor]
    ) -> dict[str, Any]:
        wanted = [
            i for i, grad in enumerate(grads) if grad.is_floating_point() or grad.is_complex()
        ]

        def reference(*primals: torch.Tensor) -> list[torch.Tensor]:
            given = values | dict(zip(targets, primals, strict=True))
            args = [given[name] for name in self._contract.names]
            outputs = self.run_reference(args, f"backward rule for {', '.join(targets)}")
            return [outputs[index] for index in wanted]

        gradients = _vjp(reference, [values[name] for name in targets], [grads[i] for i in wanted])
        return dict(zip(targets, gradients, strict=True))


def _vjp(
    function: Callable[..., list[torch.Tensor]],
    primals: list[torch.Tensor],
    grads: list[torch.Tensor],
) -> Sequence[torch.Tensor | None]:
    # Only torch.func.vjp works inside a transform, and only autograd.grad under saved-tensor hooks.
    if torch._C._are_functorch_transforms_active():
        return torch.func.vjp(function, *primals)[1](grads)  # type: ignore[no-any-return]
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep two arguments apart when they are one tensor, or one derives from the other.
        leaves = [primal.view_as(primal).requires_grad_() for primal in primals]
        pairs = [
            pair for pair in zip(function(*leaves), grads, strict=True) if pair[0].requires_grad
        ]
    if not pairs:
        return [None] * len(primals)
    outputs, used = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, leaves, used, create_graph=create_graph, allow_unused=True)
