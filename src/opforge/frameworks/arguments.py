"""The checks of a call's arguments that every front end shares."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opforge.contract import Contract, Tensor
from opforge.contract.signature import Kind, Parameter


class WrongType(TypeError):
    """Has a front end's own message for why a value does not suit its parameter."""


class Variable(NamedTuple):
    """A number that a graph is given only when it runs, so that a new value compiles nothing."""

    kind: Kind

    def __repr__(self) -> str:
        return f"a variable {self.kind.name.lower()}"


def function_for(binding: Any) -> Callable[..., Any]:
    """The function that users call, with the contract's name, parameters and docstring."""
    bind, run = binding.contract.bind, binding.run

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
                raise WrongType(f"{parameter.name}[{place}] must be Tensor, not {type_name(item)}")
        return list(value)
    return parameter.plain(value)


def type_name(value: Any) -> str:
    kind = Tensor if isinstance(value, Tensor) else type(value)
    foreign = kind.__name__ == "Tensor" and kind is not Tensor
    return f"{kind.__module__}.Tensor" if foreign else kind.__name__


def show(value: Any) -> str:
    """For a message about a value that may be anything."""
    text = repr(value)
    return text if len(text) <= 60 and "\n" not in text else f"a {type_name(value)}"


def checked(
    contract: Contract,
    args: Sequence[Any],
    plain: Callable[[Parameter, Any], Any] = plain,
    type_name: Callable[[Any], str] = type_name,
    show: Callable[[Any], str] = show,
) -> list[Any]:
    """What `plain` makes of each argument. One of the wrong type raises ArgumentError."""
    values = []
    for parameter, value in zip(contract.parameters, args, strict=True):
        try:
            values.append(plain(parameter, value))
            continue
        except WrongType as error:
            problem = str(error)
        except TypeError:
            found = type_name(value)
            if type(value) in (list, tuple) and value:  # It may be wrong only in its items.
                found += f"[{' | '.join(dict.fromkeys(map(type_name, value)))}]"
            problem = f"{parameter.name} must be {parameter.type_name}, not {found}"
        except OverflowError:
            problem = f"{parameter.name} does not fit in 64 bits"
        raise contract.refusal(problem, args, show)
    return values


def refuse_broadcast_writes(contract: Contract, views: Sequence[Any]) -> None:
    for index, view in contract.each_tensor(views, contract.overwritten):
        steps = zip(view.shape, view.strides, strict=True) if view.numel else ()
        if any(size > 1 and stride == 0 for size, stride in steps):
            problem = f"{contract.names[index]} is overwritten, so it cannot be a broadcast view"
            raise contract.refusal(problem, views, show)
