"""Sends the calls of linear layers through Siblings, in a forward that cannot be traced.

`self.q_proj(x)` becomes `siblings(self.q_proj, x, self.k_proj, self.v_proj)`, and all else stays as
it is written. The source is trusted only if it compiles to the very code that the function has.
"""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

FACTORY = "_opforge_make_siblings"
"""The global that the new code calls as it starts."""
_LOCAL = "_opforge_siblings"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_LOOPS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_UNCERTAIN = (ast.IfExp, ast.BoolOp, ast.Compare, ast.NamedExpr, ast.Yield, ast.YieldFrom)


def with_siblings(
    function: FunctionType, children: frozenset[str]
) -> tuple[CodeType, tuple[str, ...]] | None:
    """Its code with the calls of these children redirected, and the children that it calls."""
    code = function.__code__
    if children.isdisjoint(code.co_names) or {"locals", "vars"} & set(code.co_names):
        return None
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _rewritten(code, code.co_filename, source, children)


@functools.lru_cache(256)
def _rewritten(
    code: CodeType, file: str, source: str, children: frozenset[str]
) -> tuple[CodeType, tuple[str, ...]] | None:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file has been edited since it was imported.
        return None
    line = code.co_firstlineno
    # Imports stay, since they change how the rest compiles.
    tree.body = [n for n in tree.body if not isinstance(n, _SCOPES) or line in _lines(n)]
    definitions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    definition = next((node for node in definitions if _lines(node).start == line), None)
    if definition is None or not code.co_argcount or _compiled(tree, file, code) != code:
        return None

    owner = code.co_varnames[0]
    calls = [n for n in _evaluated(definition.body) if _is_call(n, owner, children)]
    if not calls:
        return None
    later = {
        call: [each.func for each in group[index + 1 :]]
        for group in _groups(definition, calls)
        for index, call in enumerate(group)
    }
    called = tuple(dict.fromkeys(call.func.attr for call in calls))
    for call in calls:
        call.args = [call.func, *call.args, *later.get(call, ())]
        call.func = ast.copy_location(ast.Name(_LOCAL, ast.Load()), call)
    start = ast.parse(f"{_LOCAL} = {FACTORY}()").body[0]
    for node in ast.walk(start):
        ast.copy_location(node, definition.body[0])
    definition.body.insert(0, start)
    return _compiled(tree, file, code), called


def _lines(node: Any) -> range:
    first = min(each.lineno for each in (node, *node.decorator_list))
    return range(first, node.end_lineno + 1)


def _compiled(tree: ast.Module, file: str, like: CodeType) -> Any:
    pending = [compile(tree, file, "exec", dont_inherit=True)]
    while pending:
        code = pending.pop()
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
    return None


def _evaluated(nodes: Any) -> Iterator[Any]:
    """All that is in this scope, with operands before what uses them."""
    for node in nodes:
        if not isinstance(node, _SCOPES + _LOOPS):
            yield from _evaluated(ast.iter_child_nodes(node))
            yield node


def _is_call(node: Any, owner: str, children: frozenset[str]) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Name(name), child), [argument], []):
            return name == owner and child in children and not isinstance(argument, ast.Starred)
    return False


def _groups(definition: ast.FunctionDef, calls: list[Any]) -> Iterator[list[Any]]:
    """Calls on one variable, which all run once the first has, before it is given a new value."""
    for parent in (definition, *_evaluated(definition.body)):
        for block in (getattr(parent, name, None) for name in ("body", "orelse")):
            groups: dict[str, list[Any]] = {}
            for statement in block if isinstance(block, list) else ():
                nodes = list(_evaluated([statement]))
                simple = isinstance(statement, ast.Assign | ast.Return)
                if simple and not any(isinstance(node, _UNCERTAIN) for node in nodes):
                    for node in nodes:
                        if node in calls and isinstance(node.args[0], ast.Name):
                            groups.setdefault(node.args[0].id, []).append(node)
                    stored = [n.id for n in nodes if isinstance(n, ast.Name) and _is_stored(n)]
                else:
                    stored = list(groups)
                yield from (groups.pop(name) for name in stored if name in groups)
            yield from groups.values()


def _is_stored(name: ast.Name) -> bool:
    return not isinstance(name.ctx, ast.Load)
