"""What running a function with stand-in values cannot show, read from its bytecode."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType

from opforge.models.tracing.graph import Unproved

_REFUSED = {
    "changes a global": ("STORE_GLOBAL", "DELETE_GLOBAL"),
    "has a try or with block": ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"),
    "has a match statement": ("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"),
    "imports a module": ("IMPORT_NAME",),
}
_PADDING = ("EXTENDED_ARG", "NOP", "PUSH_NULL")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


@dataclass(frozen=True)
class NoneTests:
    """What a function compares with None. `is` cannot be overloaded, so no stand-in sees that."""

    parameters: frozenset[str]
    anything: bool
    """Whether it also tests a value that cannot be named from the bytecode."""


@functools.lru_cache(1024)
def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _PADDING]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _variables(step: dis.Instruction, verb: str) -> tuple[str, ...]:
    """The local variables that it loads or stores. One instruction may do two things."""
    if not (f"{verb}_FAST" in step.opname or step.opname == f"{verb}_DEREF"):
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def refuse_hidden_effects(code: CodeType) -> None:
    for each in _with_nested(code):
        for step in _steps(each):
            for reason, names in _REFUSED.items():
                if step.opname in names:
                    raise Unproved(reason)
            if set(_variables(step, "STORE")) & set(code.co_freevars):
                raise Unproved("changes a nonlocal variable")
            if step.opname in _ATTRIBUTES and step.argval.startswith("__"):
                raise Unproved(f"reads {step.argval}")


def none_tests(code: CodeType) -> NoneTests:
    steps = [step for each in _with_nested(code) for step in _steps(each)]
    untouched = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    untouched -= {name for step in steps for name in _variables(step, "STORE")}
    parameters, anything = set(), False
    for index, step in enumerate(steps):
        if step.opname == "IS_OP":
            if (steps[index - 1].opname, steps[index - 1].argval) != ("LOAD_CONST", None):
                raise Unproved("compares objects with `is`")
            operand, *rest = steps[index - 2 : index + 1]
        elif step.opname.startswith("POP_JUMP") and step.opname.endswith("NONE"):
            operand, *rest = steps[index - 1 : index + 1]
        else:
            continue
        loaded = _variables(operand, "LOAD")
        if any(each.is_jump_target for each in rest):
            anything = True
        elif loaded and loaded[-1] in untouched:
            parameters.add(loaded[-1])
        elif operand.opname not in (*_ATTRIBUTES, "LOAD_GLOBAL"):
            anything = True
    return NoneTests(frozenset(parameters), anything)


def _uses(code: CodeType, name: str) -> Iterator[str]:
    """The instruction after each use of a variable."""
    for each in _with_nested(code):
        steps = _steps(each)
        for index, step in enumerate(steps):
            if name in _variables(step, "STORE") or name in _variables(step, "LOAD")[:-1]:
                yield step.opname
            elif name in _variables(step, "LOAD"):
                yield steps[index + 1].opname


def only_passes_on(code: CodeType, keywords: str) -> bool:
    """Whether its one use of **keywords is to give them to other calls."""
    takers = [each for each in _with_nested(code) if each.co_flags & inspect.CO_VARKEYWORDS]
    return takers == [code] and all(use == "DICT_MERGE" for use in _uses(code, keywords))


def only_reads_attributes(code: CodeType, name: str) -> bool:
    return "__class__" not in code.co_freevars and all(
        use in _ATTRIBUTES for use in _uses(code, name)
    )


def called_globals(code: CodeType) -> list[str]:
    """The globals that it calls, and whose names it uses for nothing else."""
    steps = _steps(code)
    others = {
        step.argval
        for index, step in enumerate(steps)
        if step.opcode in dis.hasname
        and not (step.opname == "LOAD_GLOBAL" and _is_called(steps, index))
    }
    return [name for name in code.co_names if name not in others]


def _is_called(steps: list[dis.Instruction], index: int) -> bool:
    """Whether what a LOAD_GLOBAL pushes is taken off the stack as a function to call."""
    if sys.version_info >= (3, 11):
        return bool((steps[index].arg or 0) & 1)
    depth, resume = 1, 0  # Of the stack, from that value up.
    for step in steps[index + 1 :]:
        if step.offset < resume:
            continue
        if step.opname == "JUMP_FORWARD":
            resume = step.argval
            continue
        before, depth = depth, depth + dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opname.startswith("CALL_FUNCTION") and depth == 1:
            return True
        if before == 1:
            untouched = depth == 2 and step.opname not in ("LOAD_METHOD", "DUP_TOP")
        else:
            untouched = depth > 1 or "JUMP_IF" in step.opname
        if not untouched:
            break
    return False


def global_chains(code: CodeType) -> list[tuple[str, ...]]:
    """Each global that it names, with the attributes taken from it, as ("torch", "tanh")."""
    chains: list[tuple[str, ...]] = []
    for each in _with_nested(code):
        chaining = False
        for step in _steps(each):
            if step.opname == "LOAD_GLOBAL":
                chains.append((step.argval,))
            elif chaining and step.opname in _ATTRIBUTES:
                chains[-1] += (step.argval,)
            else:
                chaining = False
                continue
            chaining = True
    return list(dict.fromkeys(chains))


def unpacked_count(frame: FrameType) -> int | None:
    """How many values the frame is unpacking right now, if that is what it is doing."""
    for step in _steps(frame.f_code):
        if step.offset == frame.f_lasti and step.opname == "UNPACK_SEQUENCE":
            return step.arg
    return None
