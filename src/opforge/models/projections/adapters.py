"""Proves that a layer of PEFT computes base(x) + B(A(dropout(x))) * scaling, by tracing it."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opforge.frameworks.torch import compat
from opforge.models.tracing.graph import Node, Unproved
from opforge.models.tracing.program import Program
from opforge.models.tracing.sandbox import Held, Sandbox
from opforge.models.tracing.symbols import Recorder, StandIn, Symbol, plain
from opforge.models.tracing.trace import following, look_inside

_NOT_LORA = "computes something other than one LoRA adapter on its base layer"
_HARMLESS = ("state", "getattr", "cast", "add", "mul", "module")


class Parts(NamedTuple):
    """Only the base layer is called while the adapter is merged or disabled."""

    base: Any
    a: Any = None
    b: Any = None
    scaling: Any = 1.0
    dropout: float = 0.0


@dataclass(frozen=True)
class _Reading:
    holds: Callable[[Any], bool]
    parts: Callable[[Any], Parts | str]


_readings: dict[type, deque[_Reading]] = defaultdict(lambda: deque(maxlen=16))


def is_adapted(module: Any) -> bool:
    """Whether PEFT has put it round another layer."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTunerLayer)


def parts_of(module: Any) -> Parts | str:
    """The modules that its class's forward calls with one argument, or why that is not LoRA."""
    known = _readings[type(module)]
    for reading in tuple(known):
        if reading.holds(module):
            return reading.parts(module)
    known.appendleft(reading := _prove(module))
    return reading.parts(module)


def _prove(module: Any) -> _Reading:
    program = Program()
    program.pin("type(self).forward", type(module).forward)
    try:
        with following():
            found = {_trace(program, module, same_dtype) for same_dtype in (True, False)}
        if len(found) > 1:
            raise Unproved(_NOT_LORA)
        result = f"{program.name(Parts)}({found.pop()})"
    except Unproved as reason:
        result = repr(f"it {reason}")
    return _Reading(program.checker(), program.define(f"def parts(self):\n    return {result}\n"))


def _trace(program: Program, module: Any, same_dtype: bool) -> str:
    """The source of the arguments of Parts."""
    sandbox, x = _Sandbox(program), Node("input", (), "x")
    sandbox.recorder = recorder = _Recorder(same_dtype)
    forward = sandbox.function(type(module).forward)
    result = plain(forward(Held(sandbox, module, "self"), Symbol(recorder, x)))
    if any(node.mutates or node.op not in _HARMLESS for node in recorder.nodes):
        raise Unproved(_NOT_LORA)
    calls = [node for node in recorder.nodes if node.op == "module"]
    if any(call.keywords for call in calls):
        raise Unproved(_NOT_LORA)
    match calls:
        case [Node(_, [_, given]) as base] if given is x and result is base:
            return str(base.target)
        case [Node(_, [_, given]) as base, Node(_, [_, rows]) as dropout, a, b] if given is x:
            chained = a.given == (dropout,) and b.given == (a,) and _before_cast(rows, a) is x
            if chained and (scaling := _scaling(result, base, b)):
                rate = _rate(program, dropout)
                return f"{base.target}, {a.target}, {b.target}, {scaling.target}, {rate}"
    raise Unproved(_NOT_LORA)


def _before_cast(rows: Any, linear: Node) -> Any:
    match rows:
        case Node("cast", [x, Node("state") as like]):
            return x if like.target == f"{linear.target}._parameters['weight']" else None
    return rows


def _scaling(result: Any, base: Node, update: Node) -> Node | None:
    """s, if the result is base + update * s in the dtype of base."""
    match result:
        case Node("cast", [Node("add", [first, Node("mul", [second, Node("state") as s])]), like]):
            return s if first is base and second is update and like is base else None
    return None


def _rate(program: Program, dropout: Node) -> str:
    match result := look_inside(program, dropout):
        case Node("dropout", [x, float(rate), Node("state") as training]) if x is dropout.given[0]:
            return f"{rate!r} if {training.target} else 0.0"
    if result is not dropout.given[0]:
        raise Unproved(_NOT_LORA)
    return "0.0"


class _Recorder(Recorder):
    """Answers one comparison of dtypes, by which PEFT decides whether to cast the input."""

    def __init__(self, same_dtype: bool) -> None:
        super().__init__()
        self._answers = [same_dtype]

    def call(self, name: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        match name, plain(args):
            case "eq", (Node("getattr", [_, "dtype"]), Node("getattr", [_, "dtype"])):
                if not self._answers:
                    raise Unproved(_NOT_LORA)
                return self._answers.pop()
        return super().call(name, target, *args, **kwargs)


class _Sandbox(Sandbox):
    """Also reads the lists and tables in which PEFT keeps its adapters."""

    def read(self, value: Any, path: str) -> Any:
        if type(value) in (list, dict, torch.nn.ModuleDict) and all(type(k) is str for k in value):
            self.program.pin(f"type({path})", type(value))
            if type(value) is torch.nn.ModuleDict:
                value, path = compat.children(value), f"{path}._modules"
            self.program.require(f"tuple({path}) == {tuple(value)!r}")
            return tuple(value) if type(value) is list else _Table(self, value, path)
        return super().read(value, path)

    # Whoever uses the parts checks that they are plain layers, which change no setting.
    read_setting = read

    def _callable(self, value: Any) -> Any:
        return _is_string if value is isinstance else super()._callable(value)


def _is_string(value: Any, kind: Held) -> bool:
    if isinstance(value, StandIn) or kind._held[1] is not str:
        raise Unproved("asks what type a value has")
    return isinstance(value, str)


class _Table(Mapping[Any, Any]):
    def __init__(self, sandbox: Sandbox, items: dict[Any, Any], path: str) -> None:
        self._sandbox, self._items, self._path = sandbox, items, path

    def __getitem__(self, key: Any) -> Any:
        value, path = self._items[key], f"{self._path}[{key!r}]"
        if type(value) not in (int, float):
            return self._sandbox.read(value, path)
        self._sandbox.program.require(f"type({path}) in (int, float)")
        return self._sandbox.recorder.add(Node("state", (), path))  # A scale may change each step.

    def __contains__(self, key: Any) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)
