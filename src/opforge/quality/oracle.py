"""Judges the values that a call gave: by the reference, and by what the contract states."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from opforge.contract import Contract
from opforge.contract.accuracy import Check, Tolerance, gradient_of
from opforge.errors import Error
from opforge.quality.cases import Case, is_arithmetic
from opforge.quality.compare import Answers
from opforge.quality.lists import Named, argument_of, named_tensors, tensors_in
from opforge.quality.memory import copied, same_bytes
from opforge.quality.rounding import is_inexact, rounded
from opforge.quality.steps import MaskFinder
from opforge.quality.subject import Outputs, differentiable, with_gradients

_HUGE = 2.0**40
"""A variant whose results pass this has met an exponential, and may overflow on the way."""


class Oracle:
    """For one case. The reference's answers are worked out once for all implementations."""

    def __init__(self, contract: Contract, reference: Any, case: Case) -> None:
        self._contract = contract
        self._reference = reference
        self._case = case
        self._accepted: dict[tuple[bool, str], torch.Tensor] = {}

    def prepare(self) -> bool:
        """Run the reference, and say whether the case is within the contract.

        A sample is. A variant is if the reference takes it and gives results that are in range.
        """
        if self._case.variant == "masked" and not self._takes_mask():
            return False
        if self._outputs is None:
            return self._case.variant is None
        if self._case.variant and not self._is_in_range(self._outputs):
            return False
        if self._has_gradients:
            _ = self._gradients
        return True

    def knows_gradients(self, got: Named) -> bool:
        """Whether the call that gave these outputs should have the reference's gradients.

        Not if it broke a variant's near tie another way, and so chose other elements.
        """
        if not self._has_gradients or self._outputs is None:
            return False
        plain = self._outputs.plain
        return self._case.variant is None or all(
            is_inexact(tensor) or torch.equal(tensor, plain[name]) for name, tensor in got.items()
        )

    @cached_property
    def _has_gradients(self) -> bool:
        if self._reference is None or not self._case.differentiable:
            return False
        return self._case.variant is None or self._is_in_range(self._gradients)

    def wrong_output(self, got: Named) -> str | None:
        return next(self._problems(got, self._outputs, False), None)

    def wrong_gradient(self, got: Named) -> str | None:
        return next(self._problems(got, self._gradients, True), None)

    def results(self, outputs: Sequence[torch.Tensor], args: Sequence[Any]) -> Named:
        """Copies of all that a call produces: its outputs and what it overwrites."""
        contract = self._contract
        written = named_tensors(contract, args, contract.overwritten)
        named = dict(zip(contract.outputs, outputs, strict=False)) | written
        return {name: tensor.clone() for name, tensor in named.items() if tensor is not None}

    def differentiate(self, function: Outputs, args: Sequence[Any]) -> Named:
        """The gradient of each argument, by its name."""
        indices = self._case.differentiable
        args = with_gradients(args, indices)
        named = named_tensors(self._contract, args, indices)
        inputs = list(named.values())
        outputs = differentiable(self._contract, function(*args))
        dtype = tensors_in(self._case.args[index] for index in indices)[0].dtype
        upstream = [_upstream_gradient(output, dtype) for output in outputs]
        gradients: Sequence[torch.Tensor] = [torch.zeros_like(each) for each in inputs]
        if outputs:
            gradients = torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True)
        return dict(zip(named, gradients, strict=True))

    def _call_reference(self, *args: Any) -> tuple[torch.Tensor, ...]:
        return self._contract.as_outputs(self._contract.invoke(self._reference, args))

    @cached_property
    def _outputs(self) -> Answers | None:
        if self._reference is None:
            return None
        return self._answers(lambda args: self.results(self._call_reference(*args), args))

    @cached_property
    def _gradients(self) -> Answers:
        return self._answers(lambda args: self.differentiate(self._call_reference, args))

    def _answers(self, evaluate: Callable[[list[Any]], Named]) -> Answers:
        return Answers(evaluate, self._case.args, extreme=self._case.variant is not None)

    def _problems(self, got: Named, answers: Answers | None, gradients: bool) -> Iterator[str]:
        for name, tensor in got.items():
            whole = argument_of(name)
            stated = self._contract.accuracy.get(gradient_of(whole) if gradients else whole)
            problem = None
            if isinstance(stated, Check):
                expected = answers.plain.get(name) if answers else None
                problem = self._failed(stated, tensor, expected, {} if gradients else got)
            elif answers and self._needs_comparing((gradients, name), tensor):
                problem = answers.mismatch(name, tensor, stated or Tolerance())
                if not problem:
                    self._accepted[gradients, name] = tensor
            if problem:
                yield f"{'the gradient of ' * gradients}{name} {problem}"

    def _needs_comparing(self, key: tuple[bool, str], got: torch.Tensor) -> bool:
        if self._case.variant == "masked" and not is_inexact(got):
            return False  # Masked elements tie, and the reference's order of them is arbitrary.
        # Most layouts give the very same bits.
        return key not in self._accepted or not same_bytes(got, self._accepted[key])

    def _failed(
        self, check: Check, got: torch.Tensor, expected: torch.Tensor | None, outputs: Named
    ) -> str | None:
        name, contract = check.function.__name__, self._contract
        given = self._outputs.plain if self._outputs else {}
        values = {**given, **outputs, **dict(zip(contract.names, self._case.args, strict=True))}
        copies = [
            copied(each) for each in (got, expected, *(values.get(use) for use in check.uses))
        ]
        verdict = check.function(*copies[:2], **dict(zip(check.uses, copies[2:], strict=True)))
        if isinstance(verdict, bool):
            verdict = torch.tensor(verdict)
        if not (isinstance(verdict, torch.Tensor) and verdict.dtype == torch.bool):
            found = verdict.dtype if isinstance(verdict, torch.Tensor) else type(verdict).__name__
            raise Error(f"the check {name} must return a bool or a tensor of them, not {found}")
        if verdict.all():
            return None
        if not verdict.ndim:
            return f"fails the check {name}"
        failures = (~verdict).nonzero()
        return (
            f"fails the check {name} in {len(failures)} of {verdict.numel()} places, "
            f"first at {failures[0].tolist()}"
        )

    def _takes_mask(self) -> bool:
        with MaskFinder() as finder:
            if self._reference is not None:
                self._call_reference(*map(copied, self._case.args))
        return bool(finder.found)

    def _is_in_range(self, answers: Answers) -> bool:
        """Finite, with room to spare. A mask may show through, as it does in a log_softmax."""
        masks = [arg.isneginf().cpu() for arg in tensors_in(self._case.args) if is_arithmetic(arg)]
        for name, plain in answers.plain.items():
            if is_inexact(plain):
                info = torch.finfo(plain.dtype)
                limit = info.max if info.bits == 8 else min(info.max / 2, _HUGE)
                exact = answers.exact[name].cpu()
                for values in (plain.cpu().to(exact.dtype), exact):
                    beyond = ~(values.abs() <= limit)
                    for mask in masks:
                        if mask.shape == values.shape:
                            beyond &= ~(mask & (values == -torch.inf))
                    if beyond.any():
                        return False
        return True


def _upstream_gradient(output: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The same values for an output whatever its precision and device, and exact in `dtype`."""
    generator = torch.Generator().manual_seed(output.numel())
    values = torch.randn(output.shape, generator=generator).to(dtype).double()
    return rounded(values).to(output.dtype).to(output.device)  # type: ignore[no-any-return]
