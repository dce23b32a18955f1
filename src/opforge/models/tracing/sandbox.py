"""Runs a function on symbols, so that all it reads is guarded and it can change nothing.

The function is rebuilt with globals, closure and `self` that go through Sandbox.read. That gives
a constant as it is, a tensor as a symbol, and any other object behind a read-only stand-in.
"""

import builtins
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from opforge.models.tracing import bytecode
from opforge.models.tracing.graph import REST, Node, Unproved
from opforge.models.tracing.origins import comes_from, is_unobserved, swappable_function
from opforge.models.tracing.program import Program, attribute, is_constant
from opforge.models.tracing.symbols import Recorder, StandIn, Symbol, plain

_PURE = (abs, all, any, bool, enumerate, float, int, len, list, max, min, range, reversed, round)
_PURE_TOO = (set, slice, sum, tuple, zip)
_CONTAINERS = (tuple, list, dict, torch.nn.ModuleList, torch.nn.Sequential)
_MISSING = object()


class Held(StandIn):
    """An object outside the function, which can be read but not changed."""

    __slots__ = ("_held",)
    _held: tuple["Sandbox", Any, str]

    def __init__(self, sandbox: "Sandbox", value: Any, path: str) -> None:
        object.__setattr__(self, "_held", (sandbox, value, path))

    def __getattr__(self, name: str) -> Any:
        sandbox, value, path = self._held
        return sandbox.attribute(value, path, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sandbox, value, path = self._held
        if not isinstance(value, torch.nn.Module):
            raise Unproved(f"calls {getattr(value, '__name__', type(value).__name__)}")
        return sandbox.call_module(value, path, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        sandbox, value, path = self._held
        if type(key) is str and type(value).__name__ == "ClassInstantier":
            # transformers' ACT2FN makes a module at each look-up, so that is left to run time.
            sandbox.program.pin(path, value)
            return functools.partial(sandbox.recorder.call, "other", _activation(value, key))
        if type(key) is slice:
            return [self[index] for index in range(len(self))[key]]
        if type(value) not in _CONTAINERS or type(key) not in (int, str):
            raise Unproved(f"looks something up in a {type(value).__name__}")
        return sandbox.read_setting(value[key], f"{path}[{key!r}]")

    def __len__(self) -> int:  # type: ignore[override]
        sandbox, value, path = self._held
        if type(value) not in _CONTAINERS or type(value) is dict:
            self._refuse()
        sandbox.program.pin(f"len({path})", len(value))
        return len(value)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return (self[index] for index in range(len(self)))


def _activation(table: Any, name: str) -> Callable[[Any], Any]:
    return lambda x: table[name](x)


class _Training(Symbol):
    """module.training, which is guarded only if the code branches on it."""

    __slots__ = ("_decide",)
    _decide: Callable[[], bool]

    def __bool__(self) -> bool:  # type: ignore[override]
        return self._decide()


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: "Sandbox", function: FunctionType) -> None:
        self._sandbox, self._function = sandbox, function

    def __missing__(self, name: str) -> Any:
        path, value = self._sandbox.program.global_of(self._function, name)
        return self._sandbox.read_setting(value, path)


class Sandbox:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.recorder = Recorder()
        self.tested: list[Node] = []
        """Values that were compared with None."""
        self.tested_anything = False

    def read(self, value: Any, path: str) -> Any:
        program = self.program
        if is_constant(value):
            program.pin(path, value)
            return value
        if isinstance(value, torch.Tensor):
            program.require(f"isinstance({path}, {program.name(torch.Tensor)})")
            return self.recorder.add(Node("state", (), path))
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            program.pin(f"{path}.__func__", value.__func__)
            owner = self.read(value.__self__, f"{path}.__self__")
            return functools.partial(self.function(value.__func__), owner)
        if type(value) is functools.partial:
            return functools.partial(
                self.read(value.func, f"{path}.func"),
                *self.read(value.args, f"{path}.args"),
                **self._keywords(value.keywords, f"{path}.keywords"),
            )
        if inner := swappable_function(value):
            program.pin(path, value)
            self.require_no_patch(value, program.name(value), "forward")
            program.pin(f"{program.name(type(value))}.forward", type(value).forward)
            return self.function(inner)
        if isinstance(value, ModuleType | FunctionType | BuiltinFunctionType | type):
            program.pin(path, value)
            return self._callable(value)
        program.require(f"{path} is not None")
        return Held(self, value, path)

    def read_setting(self, value: Any, path: str) -> Any:
        """Like read, for what a child may have changed since the guards were checked."""
        if not is_constant(value) or self._children_change_nothing():
            return self.read(value, path)
        if type(value) not in (int, float):
            raise Unproved(f"reads {path.rpartition('.')[2]} after a call that could change it")
        self.program.require(f"{path} is not None")
        return self.recorder.add(Node("state", (), path))

    def _children_change_nothing(self) -> bool:
        with self.program.trial() as guards:
            try:
                for call in self.recorder.nodes:
                    if call.op == "module":
                        follow_child(self.program, call)
            except (Unproved, Exception):
                return False
        self.program.guards |= guards
        return True

    def call_module(self, module: Any, path: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The call is recorded, not followed, so its hooks and patches will run as they are."""
        if any(isinstance(each, list | dict) for each in (*args, *kwargs.values())):
            raise Unproved("gives a module a list or a dict, which it may change")
        given = plain(args)
        return self.recorder.add(Node("module", (module, *given), path, given, plain(kwargs)))

    def _keywords(self, values: dict[str, Any], path: str) -> dict[str, Any]:
        self.program.pin(f"len({path})", len(values))
        return {key: self.read(item, f"{path}[{key!r}]") for key, item in values.items()}

    def _callable(self, value: Any) -> Any:
        name = getattr(value, "__name__", "")
        if any(value is each for each in _PURE + _PURE_TOO) or getattr(math, name, None) is value:
            return value
        if value is getattr or value is hasattr:
            return functools.partial(_ask_about, value)
        if value is builtins.super:
            return self._super
        if isinstance(value, FunctionType | BuiltinFunctionType) and comes_from(value, "torch"):
            known = any(getattr(each, name, None) is value for each in (torch, torch.nn.functional))
            name = name if known else f"other.{name}"
            return functools.partial(self.recorder.call, name, value)
        if isinstance(value, FunctionType):
            return self.function(value)
        return Held(self, value, self.program.name(value))

    def attribute(self, owner: Any, path: str, name: str) -> Any:
        program, place = self.program, attribute(path, name)
        if table := _table_of(owner, name):
            # The same value in a tenth of the time of Module.__getattr__, unless it gets hidden.
            program.pin(f"type({path})", type(owner))
            program.require(f"{name!r} not in {path}.__dict__")
            program.guards[f"{name!r} not in {program.name(type(owner))}.__dict__"] = False
            return self.read(vars(owner)[table][name], f"{path}.{table}[{name!r}]")
        if not isinstance(owner, ModuleType | type):
            declared = inspect.getattr_static(type(owner), name, None)
            on_class = attribute(f"type({path})", name)
            if isinstance(declared, property) and isinstance(declared.fget, FunctionType):
                program.pin(on_class, declared)
                return self.function(declared.fget)(Held(self, owner, path))
            if isinstance(declared, FunctionType) and name not in vars(owner):
                self.require_no_patch(owner, path, name)
                program.pin(on_class, declared)
                return functools.partial(self.function(declared), Held(self, owner, path))
            if name == "training" and isinstance(owner, torch.nn.Module):
                return self._training(owner.training, place)
        if (value := getattr(owner, name, _MISSING)) is _MISSING:
            if not (_is_fixed(owner) or self._children_change_nothing()):
                raise Unproved(f"looks for {name} after a call that could set it")
            program.require(f"not hasattr({path}, {name!r})")
            raise AttributeError(name)
        return self.read(value, place) if _is_fixed(owner) else self.read_setting(value, place)

    def require_no_patch(self, owner: Any, path: str, name: str) -> None:
        patched = name in vars(owner)
        self.program.require(f"{name!r} {'in' if patched else 'not in'} {path}.__dict__")
        if patched:
            raise Unproved(f"calls {type(owner).__name__}.{name}, which has been replaced")

    def _training(self, value: bool, path: str) -> Symbol:
        def decide() -> bool:
            self.program.pin(path, value)
            return value

        symbol = _Training(self.recorder, self.recorder.add(Node("state", (), path))._node)
        object.__setattr__(symbol, "_decide", decide)
        return symbol

    def _super(self, *given: Held) -> Held:
        frame = sys._getframe(1)
        given = given or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        (_, cls, _), (_, owner, path) = (each._held for each in given)
        parent = f"super({self.program.name(cls)}, {path})"
        return Held(self, _Parent(super(cls, owner)), parent)

    def function(self, function: FunctionType, outermost: bool = False) -> Callable[..., Any]:
        """What runs a Python function inside the sandbox."""

        def run(*args: Any, **kwargs: Any) -> Any:
            if REST in kwargs and not outermost:
                raise Unproved(f"gives unknown keywords to {function.__name__}")
            code, name = function.__code__, self.program.name(function)
            self.program.pin(f"{name}.__code__", code)
            bytecode.refuse_hidden_effects(code)
            cells = [
                CellType(self.read(cell.cell_contents, f"{self.program.name(cell)}.cell_contents"))
                for cell in function.__closure__ or ()
            ]
            twin = FunctionType(code, _Globals(self, function), closure=tuple(cells))
            if function.__defaults__:
                twin.__defaults__ = tuple(self.read(function.__defaults__, f"{name}.__defaults__"))
            if function.__kwdefaults__:
                keywords = self._keywords(function.__kwdefaults__, f"{name}.__kwdefaults__")
                twin.__kwdefaults__ = keywords
            tests = bytecode.none_tests(code)
            self.tested_anything |= tests.anything
            for parameter, value in inspect.signature(twin).bind(*args, **kwargs).arguments.items():
                if parameter in tests.parameters and isinstance(value, Symbol):
                    self.tested.append(value._node)
            return twin(*args, **kwargs)

        return run


def follow_child(program: Program, call: Node) -> tuple[Any, list[Node]]:
    """The result and the calls of a child that calls no module, and so changes no setting."""
    child, path = call.args[0], call.target
    program.pin(f"type({path}).forward", forward := type(child).forward)
    unobserved = f"{program.name(is_unobserved)}({path})"
    if not is_unobserved(child):
        program.require(f"not {unobserved}")
        raise Unproved("has hooks, or something else has replaced its forward")
    program.require(unobserved)
    sandbox = Sandbox(program)

    def symbol(value: Any) -> Any:
        return Symbol(sandbox.recorder, value) if isinstance(value, Node) else value

    keywords = {name: symbol(value) for name, value in call.keywords.items()}
    run = sandbox.function(forward)
    result = plain(run(Held(sandbox, child, path), *map(symbol, call.given), **keywords))
    if any(node.op == "module" for node in sandbox.recorder.nodes):
        raise Unproved("calls other modules")
    return result, sandbox.recorder.nodes


def _ask_about(question: Any, owner: Any, *args: Any) -> Any:
    if isinstance(owner, Symbol):
        raise Unproved("asks which attributes an argument has")
    return question(owner, *args)


def _is_fixed(owner: Any) -> bool:
    """Whether no forward pass changes it: it is part of a library, or a model's configuration."""
    if isinstance(owner, ModuleType):
        return owner.__name__.partition(".")[0] in ("torch", "math")
    return any(base.__name__ == "PreTrainedConfig" for base in type(owner).__mro__)


def _table_of(owner: Any, name: str) -> str | None:
    """Where a module keeps this parameter, buffer or child."""
    if getattr(type(owner), "__getattr__", None) is not torch.nn.Module.__getattr__:
        return None
    if name in vars(owner) or hasattr(type(owner), name):
        return None
    return next(
        (t for t in ("_parameters", "_buffers", "_modules") if name in vars(owner)[t]), None
    )


class _Parent:
    """What super() gives, less its own attributes."""

    def __init__(self, parent: Any) -> None:
        self.__parent = parent

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__parent, name)
