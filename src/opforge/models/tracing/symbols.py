"""What traced code is given in place of a tensor: an object that records what is done with it."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from opforge.models.tracing.bytecode import unpacked_count
from opforge.models.tracing.graph import Node, Unproved, call
from opforge.models.tracing.program import is_constant

_PROPERTIES = ("device", "dtype", "indices", "mT", "ndim", "shape", "T", "values")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_OTHERS = ("neg", "invert", "getitem", "lt", "le", "eq", "ne", "gt", "ge")


class StandIn:
    """Refuses every question whose answer would become part of the trace unnoticed."""

    __slots__ = ()
    _refusal = "uses an object in a way that cannot be followed"

    def _refuse(self, *args: Any) -> NoReturn:
        raise Unproved(self._refusal)

    __bool__ = __len__ = __iter__ = __contains__ = __index__ = __float__ = _refuse
    __eq__ = __hash__ = __repr__ = __format__ = __setitem__ = __delattr__ = _refuse

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unproved(f"sets the attribute {name}")


class Recorder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, node: Node) -> "Symbol":
        self.nodes.append(node)
        return Symbol(self, node)

    def call(self, name: str, target: Any, *args: Any, **kwargs: Any) -> "Symbol":
        node = call(name, target, plain(args), plain(kwargs))
        result = self.add(node)
        if name.endswith("_") and isinstance(target, str):  # Not +=, which may be of numbers.
            object.__setattr__(args[0], "_node", node)
        return result


class Symbol(StandIn):
    """A value that is known only at run time: a tensor, its shape, or any argument."""

    __slots__ = ("_node", "_recorder")
    _refusal = "decides what to do by a tensor's shape, dtype or values, or by an argument"
    _node: Node
    _recorder: Recorder

    def __init__(self, recorder: Recorder, node: Node) -> None:
        object.__setattr__(self, "_recorder", recorder)
        object.__setattr__(self, "_node", node)

    def __getattr__(self, name: str) -> Any:
        if name in _PROPERTIES:
            return self._recorder.call("getattr", getattr, self, name)
        if name.startswith("_") or not callable(getattr(torch.Tensor, name, None)):
            raise Unproved(f"uses .{name} of a value that is only known at run time")
        return lambda *args, **kwargs: self._recorder.call(name, name, self, *args, **kwargs)

    def __iter__(self) -> Iterator["Symbol"]:  # type: ignore[override]
        if (count := unpacked_count(sys._getframe(1))) is None:
            self._refuse()
        record, whole = self._recorder, self._node
        items = record.add(Node("unpack", (whole,), _unpack, (whole, count)))._node
        nodes = [Node("getitem", (whole, i), operator.getitem, (items, i)) for i in range(count)]
        return iter([record.add(node) for node in nodes])


def _unpack(values: Any, count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


def _operator(name: str, function: Any, reflected: bool = False) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: Any) -> Symbol:
        operands = (*others, self) if reflected else (self, *others)
        return self._recorder.call(name, function, *operands)

    return method


for _name in _ARITHMETIC + _OTHERS:
    setattr(Symbol, f"__{_name}__", _operator(_name, getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(Symbol, f"__r{_name}__", _operator(_name, getattr(operator, _name), reflected=True))
    setattr(Symbol, f"__i{_name}__", _operator(f"{_name}_", getattr(operator, f"i{_name}")))


def plain(value: Any) -> Any:
    """The same structure of constants, with nodes in place of symbols."""
    if isinstance(value, Symbol):
        return value._node
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    if type(value) is dict:
        return {plain(key): plain(item) for key, item in value.items()}
    if type(value) is slice:
        return slice(plain(value.start), plain(value.stop), plain(value.step))
    if not is_constant(value):
        raise Unproved("passes on an object that is neither a tensor nor a constant")
    return value
