"""Custom operators for graphs whose shapes change from run to run.

MindSpore then asks a C function for the results' shapes, and shows it only the inputs' shapes. So
the first input is a rule id: an empty tensor whose shape names the Python function to call.
"""

import ctypes
import functools
import secrets
import struct
from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
import numpy as np

from opforge.contract import Tensor
from opforge.contract.dtypes import uint8
from opforge.errors import Error
from opforge.frameworks.mindspore import bridge
from opforge.runtime import _caller

Infer = Callable[..., Sequence[Tensor]]
_FIRST_INPUT = 2
_rules: dict[tuple[int, ...], tuple[Infer, int]] = {}


def rule_id(infer: Infer, input_count: int) -> Any:
    """`infer` is given the shapes of the inputs that follow the rule id and the script."""
    ctypes.CDLL(_caller.__file__).opforge_aot_set_shape_rule(_shape_rule)
    # Random, so that one from a graph saved by another process is unknown here.
    name = (secrets.randbits(30), secrets.randbits(30))
    _rules[name] = functools.lru_cache(1024)(infer), input_count
    return ms.Tensor(np.empty((0, *name), np.uint8))


def padded(results: list[Tensor]) -> list[Tensor]:
    """One result and several need C functions of different types, so there are always several."""
    return results if len(results) > 1 else [*results, Tensor((1,), uint8)]


def custom_operator(identity: str, made: Sequence[Tensor], backward: Any) -> Any:
    operator = bridge.custom_operator(identity, made, backward, entry="opforge_aot_open")
    operator.add_prim_attr("reg_op_name", "opforge")
    operator.add_prim_attr("multi_output", True)
    return operator.add_prim_attr("cpp_infer_shape", True)


def _answer(ranks: Any, shapes: Any, reply: int, capacity: int) -> int:
    try:
        if (rule := _rules.get(tuple(shapes[0][1 : ranks[0]]))) is None:
            raise Error("the graph comes from another process; compile it again")
        infer, count = rule
        slots = range(_FIRST_INPUT, _FIRST_INPUT + count)
        results = infer(*[tuple(shapes[slot][: ranks[slot]]) for slot in slots])
        numbers = [number for result in results for number in (result.ndim, *result.shape)]
        data, answer = struct.pack(f"={len(numbers)}q", *numbers), len(results)
        if len(data) > capacity:
            raise Error(f"the outputs have {len(numbers)} sizes between them, which is too many")
    except BaseException as error:  # Nothing can be raised through C.
        data, answer = str(error).encode(errors="replace")[: capacity - 1] + b"\0", -1
    ctypes.memmove(reply, data, len(data))
    return answer


_shape_rule = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.POINTER(ctypes.c_int),
    ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)),
    ctypes.c_void_p,
    ctypes.c_int64,
)(_answer)
