"""Writes a traced function out again, with the library's operators where they match."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from opforge.models.patterns import MATCHERS, Fusion, Search
from opforge.models.projections import calls
from opforge.models.tracing.graph import REST, Graph, Node, nodes_in
from opforge.models.tracing.program import Program
from opforge.models.tracing.trace import signature


@dataclass(frozen=True)
class Placed:
    fusion: Fusion
    replaced: Sequence[Node]
    """The calls that need not run, in order. The fusion runs where the last of them did."""
    otherwise: "Placed | None" = None


def place_fusions(graph: Graph, search: Search, wanted: Callable[[Fusion], bool]) -> list[Placed]:
    """From the last call back, so that the largest match is the one that is taken."""
    users: dict[Node, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for operand in node.operands:
            users[operand].append(node)
    for node in nodes_in(graph.result):
        users[node].append(None)

    placed: list[Placed] = []
    taken: set[Node] = set()
    for node in reversed(graph.nodes):
        for matcher in MATCHERS if node not in taken else ():
            fusion = matcher(node, search)
            if fusion is None or not wanted(fusion):
                continue
            if (place := _place(fusion, graph.nodes, users)) and taken.isdisjoint(place.replaced):
                placed.append(place)
                taken.update(place.replaced)
                break
    return placed


def _place(
    fusion: Fusion, nodes: Sequence[Node], users: dict[Node, list[Node | None]]
) -> Placed | None:
    replaced = _replaced(fusion, nodes, users)
    if not _can_wait(fusion, replaced, nodes):
        return None
    if fusion.otherwise is None:
        return Placed(fusion, replaced)
    smaller = _place(fusion.otherwise, nodes, users)
    return smaller and Placed(fusion, replaced, smaller)


def _replaced(
    fusion: Fusion, nodes: Sequence[Node], users: dict[Node, list[Node | None]]
) -> list[Node]:
    """The outputs, and whatever between them and the inputs nothing else uses."""
    inputs, replaced = set(nodes_in(fusion.inputs)), set(fusion.outputs)
    for node in reversed(nodes):
        if node not in inputs and users[node] and replaced.issuperset(users[node]):
            replaced.add(node)
    return [node for node in nodes if node in replaced]


def _can_wait(fusion: Fusion, replaced: Collection[Node], nodes: Sequence[Node]) -> bool:
    """Whether those calls can all run where the last one does, and be skipped, unnoticed."""
    inputs = set(nodes_in(fusion.inputs))
    between = set(_upstream(fusion.outputs, inputs))
    last = max(map(nodes.index, replaced))
    first = min(nodes.index(node) for node in between if node in nodes and node.op != "state")
    if not inputs.isdisjoint(fusion.outputs):
        return False
    if any(node.mutates and node.given[0] not in replaced for node in between):
        return False
    for node in nodes[first : last + 1]:
        if node in replaced:
            continue
        reaches_inputs = node.op == "module" and not inputs.isdisjoint(node.operands)
        sets_a_mode = node.op == "other" and not node.operands
        if node.mutates or sets_a_mode or reaches_inputs:
            return False
        if any(operand in replaced for operand in node.operands):
            return False
    return all(node not in nodes or nodes.index(node) < last for node in inputs)


def _upstream(outputs: Sequence[Node], inputs: Collection[Node]) -> Iterator[Node]:
    pending, seen = list(outputs), set(inputs)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.operands
            yield node


def rewrite(
    program: Program,
    function: FunctionType,
    graphs: Sequence[tuple[Graph, Sequence[Placed]]],
    on_decline: Callable[[], object],
    lora: bool,
) -> FunctionType:
    """A function with the same parameters. A call that no graph covers goes to the original."""
    declared = signature(function)
    parameters = [
        each.replace(default=inspect.Parameter.empty if each.default is each.empty else ...)
        for each in declared.parameters.values()
    ]
    passed = {"KEYWORD_ONLY": "{0}={0}", "VAR_KEYWORD": "**{0}"}
    arguments = ", ".join(
        passed.get(each.kind.name, "{0}").format(each.name) for each in parameters
    )
    lines = [f"def forward{declared.replace(parameters=parameters)}:"]
    for graph, placed in graphs:
        lines.append(f"    if {' and '.join(graph.conditions) or True}:")
        body = _Writer(program, graph, program.name(on_decline), lora).lines(placed)
        lines += [f"        {line}" for line in body]
    lines.append(f"    return {program.name(function)}({arguments})")
    written: FunctionType = program.define("\n".join(lines) + "\n")
    written.__defaults__, written.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    written.__qualname__ = function.__qualname__
    return written


class _Writer:
    def __init__(self, program: Program, graph: Graph, on_decline: str, lora: bool) -> None:
        self._program, self._graph, self._on_decline = program, graph, on_decline
        self._lora = lora
        self._names = {node: f"_v{index}" for index, node in enumerate(graph.nodes)}

    def lines(self, placed: Sequence[Placed]) -> Iterator[str]:
        ends = {each.replaced[-1]: each for each in placed}
        waiting = {node for each in placed for node in each.replaced}
        steps = [ends.get(n, n) for n in self._graph.nodes if n in ends or n not in waiting]
        last_use: dict[Node, Any] = {}
        for step in steps:
            last_use |= dict.fromkeys(_made(step) + _read(step), step)
        live = {node for step in steps for node in _made(step)} - set(nodes_in(self._graph.result))
        for step in steps:
            yield from self._fused(step) if isinstance(step, Placed) else [self._statement(step)]
            # As early as the original lets go of a tensor, or earlier.
            if done := [self._names[n] for n in self._names if n in live and last_use[n] is step]:
                yield f"del {', '.join(done)}"
        yield f"return {self._value(self._graph.result)}"

    def _fused(self, placed: Placed) -> Iterator[str]:
        fusion = placed.fusion
        inputs = ", ".join(map(self._value, fusion.inputs))
        yield f"_fused = {self._program.name(fusion.function)}({inputs})"
        yield "if _fused is None:"
        smaller = placed.otherwise
        own = [node for node in placed.replaced if not smaller or node not in smaller.replaced]
        if not smaller:
            yield f"    {self._on_decline}()"
        yield from (f"    {self._statement(node)}" for node in own)
        if smaller:
            yield from (f"    {line}" for line in self._fused(smaller))
        if inner := [self._names[node] for node in own if node not in fusion.outputs]:
            yield f"    del {', '.join(inner)}"
        yield "else:"
        yield f"    {', '.join(map(self._value, fusion.outputs + fusion.passed_on))} = _fused"
        yield "_fused = None"

    def _statement(self, node: Node) -> str:
        if node.op == "state":
            return f"{self._names[node]} = {node.target}"
        arguments = [self._value(each) for each in node.given]
        for name, each in node.keywords.items():
            arguments.append(self._keyword(name, self._value(each)))
        if calls.argument_of(node):
            callee = self._program.name(calls.call)
            arguments = [node.target, *arguments, repr(self._lora)]
        elif node.op == "module":
            callee = node.target
        elif isinstance(node.target, str):
            callee = f"{arguments.pop(0)}.{node.target}"
        else:
            callee = self._program.name(node.target)
        return f"{self._names[node]} = {callee}({', '.join(arguments)})"

    @staticmethod
    def _keyword(name: str, value: str) -> str:
        if name == REST:
            return f"**{value}"
        return f"{name}={value}" if name.isidentifier() else f"**{{{name!r}: {value}}}"

    def _value(self, value: Any) -> str:
        if isinstance(value, Node):
            return self._names.get(value) or str(value.target)
        if type(value) is slice:
            return self._program.name(slice) + self._value((value.start, value.stop, value.step))
        if type(value) is dict:
            items = (f"{self._value(key)}: {self._value(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        if type(value) in (tuple, list):
            items = (f"{self._value(item)}, " for item in value)
            return ("({})" if type(value) is tuple else "[{}]").format("".join(items))
        return self._program.name(value)


def _made(step: Node | Placed) -> list[Node]:
    return list(step.fusion.outputs) if isinstance(step, Placed) else [step]


def _read(step: Node | Placed) -> list[Node]:
    if isinstance(step, Node):
        return step.operands
    return [*nodes_in(step.fusion.inputs), *(n for each in step.replaced for n in each.operands)]
