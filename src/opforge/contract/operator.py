"""The @operator decorator and the contract that it makes."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args

from opforge.contract.accuracy import Check, Tolerance, gradient_of, read_check
from opforge.contract.backward import Rule, gradient_names
from opforge.contract.checks import Unmet, require
from opforge.contract.dtypes import DType
from opforge.contract.samples import VARIANTS
from opforge.contract.signature import NO_DEFAULT, SEED_SHAPE, Kind, Parameter, read_signature
from opforge.contract.tensor import Tensor
from opforge.errors import ArgumentError, Error, check_known, suggestion

Autocast = Literal["promote", "lower", "float32", "none"]
Cases = Iterable[Mapping[str, Any]]
_Function = TypeVar("_Function", bound=Callable[..., Any])

MAX_VALUES = 63
"""OPFORGE_MAX_ARGUMENTS, less a slot that the caller keeps for the workspace."""

_BACKWARD = "_backward"
_SHOWN = 4


class Contract:
    """Everything that op.py says about one operator."""

    def __init__(
        self,
        function: Callable[..., Any],
        dtypes: Sequence[DType],
        outputs: Sequence[str] | None,
        bounded: Sequence[str],
        saved: Sequence[str],
        autocast: Autocast,
        backward_of: str | None,
        permuted: Sequence[str],
    ) -> None:
        self.function = function
        self.name = function.__name__
        self.dtypes = (dtypes,) if isinstance(dtypes, DType) else tuple(dtypes)
        self.autocast = autocast
        if backward_of is None and self.name.lower().endswith(_BACKWARD):
            backward_of = self.name[: -len(_BACKWARD)]
        self.backward_of = backward_of
        """The operator whose backward rules call this one, if that is all that it is for."""
        self.parameters, may_be_none = read_signature(function)
        count = len(may_be_none)
        numbered = ("out",) if count == 1 else tuple(f"out{index}" for index in range(count))
        self.outputs = numbered if outputs is None else _names(outputs)
        self.bounded = tuple(name for name in self.outputs if name in _names(bounded))
        """The outputs whose first size the kernel reports."""
        self.optional = tuple(itertools.compress(self.outputs, may_be_none))
        """The outputs that a call may lack."""
        self.permuted = tuple(name for name in self.outputs if name in _names(permuted))
        """The outputs that have a dim_order, and so need not be contiguous."""
        self.returned = tuple(name for name in self.outputs if name not in _names(saved))
        """The outputs that callers get. They come first; the rest are for backward rules."""
        self.rules: list[Rule] = []
        self.accuracy: dict[str, Tolerance | Check] = {}
        """How verify judges the results that do not take its default."""
        self.sample_variants: tuple[str, ...] = VARIANTS
        self.sample_cases: Callable[[], Cases] | None = None
        self.benchmark_cases: Callable[[str], Cases] | None = None

        self.names = tuple(parameter.name for parameter in self.parameters)
        self.tensors = tuple(i for i, p in enumerate(self.parameters) if p.kind is Kind.TENSOR)
        self.lists = tuple(i for i, p in enumerate(self.parameters) if p.kind is Kind.TENSORS)
        self.holders = tuple(sorted(self.tensors + self.lists))
        """The parameters that hold tensors, singly or in a list."""
        self.drawn = tuple(i for i in self.tensors if self.parameters[i].drawn)
        """The seeds that come from the framework's generator unless the caller gives them."""
        self.overwritten = tuple(i for i in self.holders if self.parameters[i].overwritten)
        self.read = tuple(i for i in self.holders if i not in self.overwritten)
        self.shared = tuple(i for i in self.holders if not self.parameters[i].dtypes)
        """The tensors that share one of the operator's dtypes."""
        self._positional = sum(not parameter.keyword_only for parameter in self.parameters)
        self._launch_only = {i for i, p in enumerate(self.parameters) if p.launch_only}

        if problem := self._problem(count, (*_names(bounded), *_names(saved), *_names(permuted))):
            raise Error(f"the contract of {self.name} {problem}")
        self.leading = min(filter(self._can_lead, self.holders), key=self._rank_as_leader)
        """The tensor whose dtype selects a kernel's variant. If a list, it may not be empty."""

    @property
    def sizes(self) -> tuple[str, ...]:
        """The names of the tensors in which a kernel reports the lengths of bounded outputs."""
        return tuple(f"{name}_size" for name in self.bounded)

    @property
    def signature(self) -> str:
        """What a compiled kernel and its caller must agree on."""
        parameters = ", ".join(map(str, self.parameters))
        outputs = [
            "permuted " * (name in self.permuted) + name + " | None" * (name in self.optional)
            for name in self.outputs + self.sizes
        ]
        return f"{self.name}({parameters}) -> ({', '.join(outputs)})"

    def each_tensor(
        self, values: Sequence[Any], among: Iterable[int] | None = None
    ) -> Iterator[tuple[int, Any]]:
        """A call's tensors, those in lists too, each with the index of its parameter."""
        for index in self.holders if among is None else among:
            if (value := values[index]) is None:
                continue
            if index in self.lists:
                yield from zip(itertools.repeat(index), value)
            else:
                yield index, value

    def map_tensors(
        self,
        function: Callable[[Any], Any],
        values: Sequence[Any],
        among: Iterable[int] | None = None,
    ) -> list[Any]:
        """The values, with function(tensor) in place of each tensor, those in lists too."""
        mapped = list(values)
        for index in self.holders if among is None else among:
            if (value := values[index]) is not None:
                mapped[index] = [*map(function, value)] if index in self.lists else function(value)
        return mapped

    def leading_tensor(self, values: Sequence[Any]) -> Any:
        """The tensor that says which device runs a call."""
        value = values[self.leading]
        if self.leading not in self.lists:
            return value
        if not value:
            raise ArgumentError(
                f"{self.name}: {self.names[self.leading]} is empty, so the call has no device",
                fix="skip the call when there are no tensors",
            )
        return value[0]

    def backward(self, *targets: str) -> Callable[[_Function], _Function]:
        """Declare the rule that gives the gradients of these arguments."""
        if not targets or not all(isinstance(target, str) for target in targets):
            example = self.names[self.leading]
            raise Error(
                "a backward rule must name the arguments whose gradients it returns",
                fix=f'@{self.name}.backward("{example}")',
            )

        def add(function: _Function) -> _Function:
            taken = {target for rule in self.rules for target in rule.targets}
            free = {self.names[index] for index in self.read} - taken
            uses = tuple(inspect.signature(function).parameters)
            available = (*self.names, *self.outputs, *gradient_names(self.returned), "ops", "needs")
            no = f"backward rule {function.__name__}: {{}} is not"
            problem = f"{no} a tensor argument, is overwritten, or has a rule already"
            check_known(targets, free, problem)
            check_known(uses, available, f"{no} an argument, an output, a gradient, ops or needs")
            one_list = len(targets) == 1 and self.names.index(targets[0]) in self.lists
            self.rules.append(Rule(function, targets, uses, one_list))
            return function

        return add

    def samples(self, function: _Function) -> _Function:
        """Declare the generator of the small calls that verify checks."""
        self.sample_cases = function
        return function

    def variants(self, *names: str) -> None:
        """Let verify make only these variants of the samples: negative, tiny, large or masked."""
        check_known(names, VARIANTS, f"{self.name}: {{}} is not a variant")
        self.sample_variants = names

    def tolerance(self, *results: str, atol: float = 0.0, rtol: float = 0.0) -> None:
        """Let these results be off by atol + rtol * |exact| in verify, on top of rounding.

        A result is an output, an overwritten argument, or grad_NAME for an argument's gradient.
        """
        self._state_accuracy(results, Tolerance(atol, rtol))

    def check(self, *results: str) -> Callable[[_Function], _Function]:
        """Declare the function that judges these results in verify, in place of its comparison.

        It is given the result and the reference's, then the arguments and outputs that it names.
        It returns whether the result is right, as a bool or as a tensor of them.
        """
        self._require_results(results)

        def add(function: _Function) -> _Function:
            self._state_accuracy(results, read_check(function, self.names + self.outputs))
            return function

        return add

    def benchmarks(self, function: _Function) -> _Function:
        """Declare the generator of the calls that bench times. It is given the device's type."""
        self.benchmark_cases = function
        return function

    def declaration(self, spell: Callable[[Parameter], str] = lambda each: each.name) -> str:
        """The parameter list of a Python function, with `*` before the keyword-only ones."""
        words, split = [*map(spell, self.parameters)], self._positional
        return ", ".join([*words[:split], "*", *words[split:]] if words[split:] else words)

    def define(self, body: Sequence[str], closure: Mapping[str, Any]) -> Any:
        """A function with the operator's name, parameters, defaults and docstring."""
        head = [f"def make({', '.join(closure)}):", f" def {self.name}({self.declaration()}):"]
        source = "\n".join([*head, *(f"  {line}" for line in body), f" return {self.name}"])
        exec(compile(source, f"<opforge {self.name}>", "exec"), namespace := dict[str, Any]())
        function = namespace["make"](**closure)
        defaulted = [each for each in self.parameters if each.default is not NO_DEFAULT]
        function.__defaults__ = tuple(each.default for each in defaulted if not each.keyword_only)
        function.__kwdefaults__ = {e.name: e.default for e in defaulted if e.keyword_only}
        function.__qualname__, function.__doc__ = self.name, self.function.__doc__
        return function

    @functools.cached_property
    def bind(self) -> Callable[..., list[Any]]:
        """Lists a call's arguments in order, defaults included. Signature.bind would be slow."""
        return self.define([f"return [{', '.join(self.names)}]"], {})  # type: ignore[no-any-return]

    def invoke(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Call a function that has this operator's parameters, or the first few of them."""
        split = self._positional
        if split >= len(values):
            return function(*values)
        keywords = dict(zip(self.names[split:], values[split:], strict=False))
        return function(*values[:split], **keywords)

    def infer(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Check a call, whose tensors are contract Tensors, and give its outputs.

        Each is a Tensor, or None for an optional one that this call lacks.
        """
        self.leading_tensor(values)
        try:
            self._check_tensors(values)
            result = self.invoke(self.function, self.planned(values))
        except Unmet as unmet:
            raise self.refusal(str(unmet), values) from None
        except (IndexError, ValueError, ArithmeticError) as error:  # Such as a scalar's shape[-1].
            raise self.refusal(
                f"the arguments do not fit its contract ({error})", values
            ) from error
        # Returning an argument stands for x.like(), whatever its strides.
        given = {id(tensor) for _, tensor in self.each_tensor(values)}
        outputs = tuple(out.like() if id(out) in given else out for out in self.as_outputs(result))
        if len(outputs) != len(self.outputs):
            raise Error(f"{self.name} declares {len(self.outputs)} outputs but returned {result!r}")
        for name, output in zip(self.outputs, outputs, strict=True):
            if output is None and name in self.optional:
                continue
            if not isinstance(output, Tensor) or output.bounded != (name in self.bounded):
                raise Error(
                    f"the contract of {self.name} returned {output!r} as {name}",
                    needs="x.like(...), with at_most(...) first for the outputs named in bounded=",
                )
            if output.strides is not None and name not in self.permuted:
                raise Error(
                    f"the contract of {self.name} gives {name} a dim_order",
                    fix=f'declare it, with @operator(..., permuted="{name}")',
                )
            for size in output.shape:
                if type(size) is int and size < 0:
                    raise self.refusal(f"{name} would have the negative size {size}", values)
        return outputs

    def as_outputs(self, result: Any) -> tuple[Any, ...]:
        """What a function with this operator's results returned, as a tuple."""
        if isinstance(result, tuple | list):
            return tuple(result)
        return () if result is None and not self.optional else (result,)

    def planned(self, values: Sequence[Any]) -> Sequence[Any]:
        """The values that checks and plans may depend on: launch-only ones become None.

        A list becomes a tuple, so that it compares with a shape however the caller spelt it.
        """
        return [
            None if i in self._launch_only else tuple(value) if type(value) is list else value
            for i, value in enumerate(values)
        ]

    def describe(self, values: Sequence[Any], show: Callable[[Any], str] = repr) -> str:
        pairs = zip(self.names, values, strict=True)
        return ", ".join(f"{name}={_abridged(value, show)}" for name, value in pairs)

    def refusal(
        self, problem: str, values: Sequence[Any], show: Callable[[Any], str] = repr
    ) -> ArgumentError:
        return ArgumentError(f"{self.name}: {problem}", found=self.describe(values, show))

    def _state_accuracy(self, results: Sequence[str], accuracy: Tolerance | Check) -> None:
        self._require_results(results)
        for name in results:
            if name in self.accuracy:
                raise Error(f"{self.name}: {name} has a tolerance or a check already")
            self.accuracy[name] = accuracy

    def _require_results(self, results: Sequence[str]) -> None:
        written = [self.names[index] for index in self.overwritten]
        gradients = [gradient_of(self.names[index]) for index in self.read]
        known = (*self.outputs, *written, *gradients)
        if not results or not all(isinstance(name, str) for name in results):
            raise Error(
                f"a tolerance or a check of {self.name} must name the results that it is for",
                needs=f"some of {', '.join(map(repr, known))}",
            )
        problem = f"{self.name}: {{}} is no output, overwritten argument or gradient"
        check_known(results, known, problem)

    def _check_tensors(self, values: Sequence[Any]) -> None:
        first: tuple[str, DType] | None = None
        for index, tensor in self.each_tensor(values):
            parameter, name = self.parameters[index], self.names[index]
            allowed = parameter.dtypes or self.dtypes
            if tensor.dtype not in allowed:
                raise Unmet(f"{name} must be {' or '.join(map(str, allowed))}")
            if index in self.lists and tensor.dtype is not values[index][0].dtype:
                raise Unmet(f"the tensors in {name} must have one dtype")
            if parameter.seed:
                require(tensor.shape == SEED_SHAPE, f"{name} must hold a seed and an offset")
            if not parameter.dtypes:
                first = first or (name, tensor.dtype)
                if tensor.dtype is not first[1]:
                    raise Unmet(f"{name} must have the dtype of {first[0]}")

    def _can_lead(self, index: int) -> bool:
        return not (self.parameters[index].optional or self.parameters[index].seed)

    def _rank_as_leader(self, index: int) -> tuple[bool, bool]:
        return index not in self.shared, index in self.lists

    def _problem(self, output_count: int, marked: Sequence[str]) -> str | None:
        names = (*self.names, *self.outputs, *self.sizes)
        if not any(map(self._can_lead, self.holders)):
            return "needs a tensor argument that is not optional, to say which device runs it"
        if not self.dtypes or not all(isinstance(dtype, DType) for dtype in self.dtypes):
            return "needs opforge's own dtypes, such as dtypes=FLOATS or dtypes=[float32]"
        if len(self.outputs) != output_count:
            return f"returns {output_count} outputs but names {len(self.outputs)}"
        if not self.outputs and not self.overwritten:
            return "has no output and overwrites nothing; mark an argument Overwritten[Tensor]"
        if self.autocast not in get_args(Autocast):
            return (
                f"has autocast={self.autocast!r}; {suggestion(self.autocast, get_args(Autocast))}"
            )
        if self.backward_of is not None and not isinstance(self.backward_of, str):
            return f"needs an operator's name as backward_of, not {self.backward_of!r}"
        if len(names) > MAX_VALUES:
            return f"has {len(names)} arguments and outputs, and the limit is {MAX_VALUES}"
        if self.outputs and (
            not self.returned or self.outputs[: len(self.returned)] != self.returned
        ):
            return "must list its saved outputs last, after at least one other"
        for name in self.bounded:
            if name in self.optional + self.permuted:
                return f"has the bounded output {name!r}, which can be neither None nor permuted"
        for name in marked:
            if name not in self.outputs:
                return f"marks {name!r}, which is not an output; {suggestion(name, self.outputs)}"
        for name in (self.name, *names):
            if not (name.isascii() and name.isidentifier()):
                return f"uses the name {name!r}, which is not an ASCII identifier"
            if names.count(name) > 1:
                return f"uses the name {name!r} twice; name the outputs with outputs=(...)"
        return None


def _abridged(value: Any, show: Callable[[Any], str]) -> str:
    """A value for a message, where a list of hundreds of tensors would hide the rest."""
    if not (isinstance(value, list | tuple) and value and hasattr(value[0], "shape")):
        return show(value)
    more = [f"and {len(value) - _SHOWN} more"] * (len(value) > _SHOWN)
    return f"[{', '.join([*map(show, value[:_SHOWN]), *more])}]"


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def operator(
    *,
    dtypes: Sequence[DType],
    outputs: Sequence[str] | None = None,
    bounded: Sequence[str] = (),
    saved: Sequence[str] = (),
    autocast: Autocast = "promote",
    backward_of: str | None = None,
    permuted: Sequence[str] = (),
) -> Callable[[Callable[..., Any]], Contract]:
    """Make a contract of a function that checks its arguments and returns its outputs' shapes.

    dtypes: every tensor argument has the same one of these, unless it is Annotated with its own.
    outputs: the outputs' names; by default `out`, or `out0`, `out1` and so on.
    bounded: the outputs whose first size is at_most(...) and is reported by the kernel.
    saved: trailing outputs that only backward rules see, such as a softmax's normaliser.
    autocast: under autocast, cast the tensors that share a dtype to the widest among them
        ("promote"), to autocast's dtype ("lower"), to "float32", or not at all ("none").
    backward_of: the operator whose backward rules call this one, which then follows its policy.
        An operator called NAME_backward need not say so.
    permuted: the outputs that are given a dim_order, such as that of a channels-last input.
    """
    return lambda function: Contract(
        function, dtypes, outputs, bounded, saved, autocast, backward_of, permuted
    )
