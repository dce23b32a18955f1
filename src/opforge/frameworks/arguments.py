"""Holds a call's arguments to their declared kinds, once a front end has described its tensors."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from opforge.contract import Contract, Tensor
from opforge.contract.operator import abridged
from opforge.contract.signature import NO_DEFAULT, Kind, Parameter, type_found
from opforge.errors import ArgumentError


class Unfit(TypeError):
    """A front end's own words for why a value is not of its parameter's kind."""


def binder(contract: Contract) -> Callable[..., list[Any]]:
    """A function of the operator's parameters that lists their values, defaults included."""
    signature = inspect.signature(contract.function)
    defaults = [each.default for each in contract.parameters]
    fewest = max((i + 1 for i, value in enumerate(defaults) if value is NO_DEFAULT), default=0)
    most = sum(not each.keyword_only for each in contract.parameters)

    def bind(*args: Any, **kwargs: Any) -> list[Any]:
        if not kwargs and fewest <= len(args) <= most:  # Signature.bind is slow.
            return [*args, *defaults[len(args) :]]
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{contract.name}(): {error}") from None
        return [given.get(each.name, each.default) for each in contract.parameters]

    return bind


def function_for(binding: Any, run: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """The function that users call, with the contract's name, parameters and docstring."""
    bind = binder(binding.contract)

    @functools.wraps(binding.contract.function)
    def function(*args: Any, **kwargs: Any) -> Any:
        return run(bind(*args, **kwargs))

    vars(function).update(_opforge_binding=binding)
    return function


def described(args: Sequence[Any], arrays: Any, describe: Callable[[Any], Tensor]) -> list[Any]:
    """The arguments, with a description for each of the type `arrays`, those in lists too."""

    def one(value: Any) -> Any:
        return describe(value) if isinstance(value, arrays) else value

    return [[*map(one, arg)] if type(arg) in (list, tuple) else one(arg) for arg in args]


def plain(parameter: Parameter, value: Any) -> Any:
    """As Parameter.plain, and a tensor's description or a list of them is taken too."""
    if parameter.kind is Kind.TENSOR and isinstance(value, Tensor):
        return value
    if parameter.kind is Kind.TENSORS and isinstance(value, list | tuple):
        for place, item in enumerate(value):
            if not isinstance(item, Tensor):
                raise Unfit(f"{parameter.name}[{place}] must be Tensor, not {_type_name(item)}")
        return list(value)
    return parameter.plain(value)


def checked(
    contract: Contract, described: Sequence[Any], plain: Callable[[Parameter, Any], Any] = plain
) -> list[Any]:
    """The values that Contract.infer takes."""
    values = []
    for parameter, value in zip(contract.parameters, described, strict=True):
        try:
            values.append(plain(parameter, value))
        except Unfit as unfit:
            raise refusal(contract, str(unfit), described) from None
        except TypeError:
            found = type_found(value, _type_name)
            problem = f"{parameter.name} must be {parameter.type_name}, not {found}"
            raise refusal(contract, problem, described) from None
        except OverflowError:
            problem = f"{parameter.name} does not fit in 64 bits"
            raise refusal(contract, problem, described) from None
    return values


def refuse_broadcast_writes(contract: Contract, views: Sequence[Any]) -> None:
    for index, view in contract.each_tensor(views, contract.overwritten):
        steps = zip(view.shape, view.strides, strict=True) if view.numel else ()
        if any(size > 1 and stride == 0 for size, stride in steps):
            problem = f"{contract.names[index]} is overwritten, so it cannot be a broadcast view"
            raise refusal(contract, problem, views)


def refusal(contract: Contract, problem: str, values: Sequence[Any]) -> ArgumentError:
    """As Contract.refusal, for values that may be anything."""
    pairs = zip(contract.names, values, strict=True)
    found = ", ".join(f"{name}={abridged(value, _show)}" for name, value in pairs)
    return ArgumentError(f"{contract.name}: {problem}", found=found)


def _type_name(value: Any) -> str:
    kind = Tensor if isinstance(value, Tensor) else type(value)
    foreign = kind.__name__ == "Tensor" and kind is not Tensor
    return f"{kind.__module__}.Tensor" if foreign else kind.__name__


def _show(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 and "\n" not in text else f"a {_type_name(value)}"
