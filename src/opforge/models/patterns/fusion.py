"""What a matcher gives, and the terms that matchers share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opforge.models.tracing.graph import Node

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Fusion:
    """function(*inputs) gives the outputs' values, or None if the graph's own calls must run."""

    operators: tuple[str, ...]
    outputs: tuple[Node, ...]
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    otherwise: "Fusion | None" = None
    """A fusion of fewer calls with the same outputs, which is tried if this one gives None."""
    passed_on: tuple[Node, ...] = ()
    """Inputs that the function gives back after the outputs, for later calls to use instead."""


@dataclass(frozen=True)
class Search:
    nodes: Sequence[Node]
    inside: Callable[[Node], Any]
    """What a call of a child module computes from its argument, or None if that is not known."""
    lora: bool = True
    """Whether adapters may be fused."""


Matcher = Callable[[Node, Search], Fusion | None]


def either_order(node: Any, op: str) -> Iterator[tuple[Any, Any]]:
    """The operands of a sum or a product, both ways round. Nothing, for any other value."""
    if isinstance(node, Node) and node.op == op:
        first, second = node.args
        yield first, second
        yield second, first


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def before_upcast(node: Any) -> Any:
    match node:
        case Node("cast", [x, torch.float32]):
            return before_upcast(x)
    return node


def before_casts(node: Any) -> Any:
    """Less its casts. Whoever looks through them must ask dtype_sources what they were."""
    match node:
        case Node("cast", [x, _]):
            return before_casts(x)
    return node


def last_axis(node: Any) -> tuple[Any, Any, Any, Any] | None:
    """(x, start, stop, step), if the node is x[..., start:stop:step]."""
    match node:
        case Node("getitem", [x, tuple([first, slice() as cut])]) if first is ...:
            return x, cut.start or 0, cut.stop, cut.step or 1
    return None


def halves_of(first: Any, second: Any) -> Any:
    """x, if these are the halves of its last axis."""
    match first, second:
        case Node("getitem", [Node("chunk", [x, 2, -1]) as pair, 0]), Node("getitem", [same, 1]):
            return x if same is pair else None
    match last_axis(first), last_axis(second):
        case (x, 0, stop, 1), (same, start, None, 1) if same is x:
            return x if _is_half(stop, x) and _is_half(start, x) else None
    return None


def _is_half(size: Any, x: Node) -> bool:
    match size:
        case Node("floordiv", [Node("size", [whole, -1]), 2]):
            return before_upcast(whole) is before_upcast(x)
    return False


def dtype_sources(node: Any, inputs: Sequence[Any]) -> tuple[int, ...] | None:
    """Which of the inputs' dtypes are promoted to give the node's. -1 stands for float32.

    None if anything on the way is cast to another dtype, which would be more than rounding.
    """
    for index, each in enumerate(inputs):
        if node is each and isinstance(node, Node):
            return (index,)
    if node is torch.float32:
        return (-1,)
    if not isinstance(node, Node):
        return None if isinstance(node, torch.dtype) else ()
    match node.op, *node.args:
        case ("cast", x, dtype) | ("softmax", x, _, torch.dtype() as dtype):
            return dtype_sources(x, inputs) and dtype_sources(dtype, inputs)
        case "softmax", _, _, Node("getattr", [like, "dtype"]):
            return dtype_sources(like, inputs)
        case ("rms_norm" | "layer_norm", x, _, *rest):
            parts = [x, *rest]
        case ("add" | "sub" | "mul" | "div", *parts):
            pass
        case op, x, *_ if op != "module":
            parts = [x]
        case _:
            return None
    found = [dtype_sources(part, inputs) for part in parts]
    return None if None in found else tuple(sorted({i for each in found for i in each or ()}))


def promoted(sources: tuple[int, ...], tensors: Sequence[Any]) -> torch.dtype:
    dtype: torch.dtype = tensors[sources[0]].dtype
    for index in sources:
        # Two different dtypes among the kernels' three can only meet in float32.
        if index < 0 or tensors[index].dtype is not dtype:
            return torch.float32
    return dtype


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype is dtype else tensor.to(dtype)


def fits(tensor: Any) -> bool:
    """Whether the library's kernels take it. A subclass from outside PyTorch may mean anything."""
    kind = type(tensor)
    if kind not in _PLAIN and not (
        isinstance(tensor, torch.Tensor) and kind.__module__.startswith("torch.")
    ):
        return False
    return tensor.dtype in _FLOATS and not tensor.is_nested


def is_row_major(tensor: torch.Tensor) -> bool:
    """Whether arithmetic on it gives a contiguous result, as the operators do."""
    if tensor.is_contiguous():
        return True
    steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]
    return all(steps[index] >= steps[index + 1] for index in range(len(steps) - 1))


def has_tokens_outermost(tensor: torch.Tensor) -> bool:
    """Whether it is [B, heads, S, D] and a view of [B, S, heads, D], an order to be kept."""
    return tensor.ndim == 4 and is_row_major(tensor.transpose(1, 2))


def is_autocast(tensor: torch.Tensor) -> bool:
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)
