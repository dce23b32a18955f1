"""An operator as a NumPy user calls it."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from opforge import platforms
from opforge.contract import dtypes
from opforge.contract.signature import SEED_SHAPE
from opforge.frameworks import arguments
from opforge.frameworks.numpy.dtypes import numpy_dtype, own_dtype, own_value
from opforge.runtime import _caller, scope, selection
from opforge.runtime.adapter import (
    FRESH_ALIGNMENT,
    Call,
    Device,
    Planned,
    Thunk,
    View,
    count_cores,
    dense_strides,
)
from opforge.runtime.registry import Operator
from opforge.runtime.site import Chosen, Site

Array = np.ndarray[Any, Any]


def _strides(array: Array) -> tuple[int, ...] | None:
    """In elements. None for what only NumPy has: a reversed axis, or a field of a record."""
    size = array.itemsize or 1
    if any(step < 0 or step % size for step in array.strides):
        return None
    return tuple(step // size for step in array.strides)


def _describe(array: Array) -> Any:
    strides = None
    if not array.flags.c_contiguous and (strides := _strides(array)) is None:
        raise TypeError("no kernel takes these strides")
    return array.ctypes.data, array.shape, strides, own_dtype(array.dtype), 1, 0


def _view(array: Array) -> View:
    address = array.ctypes.data | FRESH_ALIGNMENT * 4
    if array.flags.c_contiguous or (strides := _strides(array)) is None:
        strides = dense_strides(array.shape)
    dense = strides == dense_strides(array.shape)
    return View(array.shape, own_dtype(array.dtype), strides, address & -address, dense)


def _allocate(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> Any:
    """NumPy's own allocations are aligned to 16 bytes only."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + FRESH_ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % FRESH_ALIGNMENT, strides)


def _allocator(view: View) -> Thunk:
    dtype = numpy_dtype(view.dtype)
    return _allocate, (view.shape, dtype, tuple(step * dtype.itemsize for step in view.strides))


_HOST = _caller.host(
    np.ndarray,
    _describe,
    {dtype: dtype for dtype in dtypes.BY_NAME.values()},
    scope.current.get,
    np.copyto,
    lambda output, length: output[:length],
    None,
    count_cores,
)


class Binding(Site):
    def __init__(self, operator: Operator, ops: ModuleType) -> None:
        super().__init__(operator, _HOST)
        self.function = arguments.function_for(self)

    def run(self, args: list[Any]) -> Any:
        contract = self.contract
        args = self._completed(args)
        for index in contract.overwritten:
            for array in args[index] if isinstance(args[index], list | tuple) else [args[index]]:
                if isinstance(array, np.ndarray) and not array.flags.writeable:
                    problem = f"{contract.names[index]} is overwritten, and this array is read-only"
                    raise contract.refusal(problem, self._values(args))
        result = self.compiled.run(*args)
        if (count := len(contract.returned)) == len(contract.outputs):
            return result
        return result[:count] if count > 1 else result[0]

    def which(self, /, *args: Any, **kwargs: Any) -> selection.Choice:
        call = self._call(self._completed(self.contract.bind(*args, **kwargs)))
        return selection.explain(self.operator, call, scope.current.get().policy)

    def choose(self, *args: Any) -> Chosen:
        _, prepared, record = self.select(self._call(args))
        assert isinstance(prepared, Planned)
        allocators = [*map(_allocator, prepared.allocated + prepared.copies)]
        prepared.plan.bind(_HOST, allocators, None, None)
        return Chosen(prepared.plan, record)

    def irregular(self, *args: Any) -> Any:
        contract = self.contract
        pairs = enumerate(zip(args, self._values(args), strict=True))
        given = [arg if index in contract.holders else value for index, (arg, value) in pairs]
        seen = contract.map_tensors(lambda x: x.copy() if _strides(x) is None else x, given)
        result = self.run_uncached(*seen)
        written = (contract.each_tensor(each, contract.overwritten) for each in (given, seen))
        for (_, array), (_, copy) in zip(*written, strict=True):
            if copy is not array:
                np.copyto(array, copy)
        return result

    def _completed(self, args: list[Any]) -> list[Any]:
        for index in self.contract.drawn:
            if args[index] is None:
                args[index] = np.random.randint(2**62, size=SEED_SHAPE, dtype=np.int64)
        return [*map(own_value, self.contract.parameters, args)]

    def _values(self, args: Sequence[Any]) -> list[Any]:
        return arguments.checked(self.contract, arguments.described(args, np.ndarray, _view))

    def _call(self, args: Sequence[Any]) -> Call:
        values = self._values(args)
        arguments.refuse_broadcast_writes(self.contract, values)
        device = Device("numpy", "cpu", 0, platforms.get("cpu"), None)
        return Call(values, self.contract.infer(values), device)
