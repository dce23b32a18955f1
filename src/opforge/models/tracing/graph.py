"""A traced function as a list of calls, each under one name however it was spelt."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch

REST = "**"
"""The keyword under which a call is given the traced function's own **kwargs."""


class Unproved(BaseException):
    """What the code computes cannot be established. The message completes "it ...".

    It is no Exception, so that it passes through the code that is being traced.
    """


@dataclass(eq=False)
class Node:
    """One value. Patterns match `op` and `args`; the rest says how to compute it again."""

    op: str
    """A name from _OPERANDS; or "input", "state", "module", "cast" or "other"."""
    args: tuple[Any, ...] = ()
    target: Any = None
    """A function; a method's name; or, for an input, a state or a module, its expression."""
    given: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)
    mutates: bool = False

    @property
    def operands(self) -> list["Node"]:
        return list(nodes_in((self.given, self.keywords)))


@dataclass(frozen=True)
class Graph:
    nodes: Sequence[Node]
    """In the order in which they ran."""
    result: Any
    conditions: Sequence[str] = ()
    """Expressions over the arguments, which must hold for the function to do this."""


def nodes_in(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, slice):
        yield from nodes_in((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nodes_in(item)


_Operands = Callable[..., tuple[Any, ...]]
_UNARY: _Operands = lambda input: (input,)  # noqa: E731
_BINARY: _Operands = lambda input, other: (input, other)  # noqa: E731
_SHAPED: _Operands = lambda input, *sizes: (input, _flat(sizes))  # noqa: E731
_REDUCING: _Operands = lambda input, dim, keepdim=False: (input, *_flat((dim,)), keepdim)  # noqa: E731

# Each known call's arguments by position, with their defaults.
_OPERANDS: dict[str, _Operands] = {
    **dict.fromkeys(("neg", "sqrt", "rsqrt", "square", "sigmoid", "tanh"), _UNARY),
    **dict.fromkeys(("bool", "invert", "zeros_like", "contiguous"), _UNARY),
    **dict.fromkeys(("add", "sub", "mul", "div", "floordiv", "pow"), _BINARY),
    **dict.fromkeys(("getitem", "getattr", "size", "unsqueeze"), _BINARY),
    **dict.fromkeys(("reshape", "expand"), _SHAPED),
    **dict.fromkeys(("mean", "sum"), _REDUCING),
    "cat": lambda tensors, dim=0: (tuple(tensors), dim),
    "stack": lambda tensors, dim=0: (tuple(tensors), dim),
    "chunk": lambda input, chunks, dim=0: (input, chunks, dim),
    "flatten": lambda input, start_dim=0, end_dim=-1: (input, start_dim, end_dim),
    "gather": lambda input, dim, index: (input, dim, index),
    "scatter": lambda input, dim, index, value: (input, dim, index, value),
    "masked_fill": lambda input, mask, value: (input, mask, value),
    "repeat_interleave": lambda input, repeats, dim=None: (input, repeats, dim),
    "topk": lambda input, k, dim=-1, largest=True, sorted=True: (input, k, dim, largest),
    "softmax": lambda input, dim, dtype=None: (input, dim, dtype),
    "silu": lambda input, inplace=False: (input,),
    "transpose": lambda input, dim0, dim1: (input, dim0, dim1),
    "linear": lambda input, weight, bias=None: (input, weight, bias),
    "embedding": lambda input, weight, padding_idx=None, max_norm=None, *_: (
        input,
        weight,
        max_norm,
    ),
    "dropout": lambda input, p=0.5, training=True, inplace=False: (input, p, training),
    "gelu": lambda input, approximate="none": (input, approximate),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: (
        (input, normalized_shape, weight, eps)
    ),
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: (
        (input, normalized_shape, weight, bias, eps)
    ),
}
_SYNONYMS = {"truediv": "div", "view": "reshape", "concat": "cat", "multiply": "mul"}
_FRESH = {"add", "sub", "mul", "div", "gather", "zeros_like", "softmax", "sigmoid", "rsqrt"}
"""Calls whose result shares memory with nothing, so that overwriting it harms no other value."""


def _flat(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


def call(name: str, target: Any, given: tuple[Any, ...], keywords: Mapping[str, Any]) -> Node:
    """The node for a call of PyTorch's function or method of this name."""
    in_place = name.endswith("_")
    names = target.__code__.co_varnames if isinstance(target, FunctionType) else ()
    named = {**dict(zip(names, given, strict=False)), **keywords}
    mutates = in_place or "out" in named or named.get("inplace", False) is not False
    op, args = "other", ()
    if not mutates or (in_place and given and _is_fresh(given[0])):
        op, args = _canonical(name.removesuffix("_"), given, keywords)
    return Node(op, args, target, given, keywords, mutates)


def _is_fresh(value: Any) -> bool:
    match value:
        case Node("getitem", [Node("topk"), 0]):
            return True
    return isinstance(value, Node) and value.op in _FRESH


def _canonical(name: str, given: tuple[Any, ...], keywords: Mapping[str, Any]) -> tuple[str, Any]:
    name = _SYNONYMS.get(name, name)
    if name in ("float", "to", "type", "type_as") and set(keywords) <= {"dtype"}:
        match name, *given, *keywords.values():
            case "float", x:
                return "cast", (x, torch.float32)
            case ("type_as", x, like) | (_, x, Node("getattr", [like, "dtype"])):
                return "cast", (x, like)
            case _, x, torch.dtype() as dtype:
                return "cast", (x, dtype)
    if name not in _OPERANDS:
        return "other", ()
    try:
        args = _OPERANDS[name](*given, **keywords)
    except TypeError:
        return "other", ()
    match name, *args:
        case "square", x:
            return "pow", (x, 2)
        case "pow", x, -0.5:
            return "rsqrt", (x,)
        case "getitem", Node("getattr", [x, "shape"]), int(axis):
            return "size", (x, axis)
        case "getattr", Node("topk") as pair, "values" | "indices" as part:
            return "getitem", (pair, int(part == "indices"))
    return name, args
