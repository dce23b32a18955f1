"""One kind of call, and the custom call that it becomes on each device."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from opforge import platforms
from opforge.contract.signature import Kind
from opforge.errors import Error
from opforge.frameworks.arguments import Variable
from opforge.frameworks.numpy.dtypes import numpy_dtype
from opforge.runtime import _caller, scope, script, selection
from opforge.runtime.adapter import Call, Device, count_cores, fresh
from opforge.runtime.policy import Policy
from opforge.runtime.registry import Operator
from opforge.runtime.settings import size_plan_cache

PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
"""As JAX's lowering names them, which is as opforge does, and then as XLA does."""
_TARGET = "opforge"


class Results(NamedTuple):
    outputs: list[Any]
    """None where one is absent. A bounded one has its full size."""
    lengths: dict[str, Any]
    """Of the bounded outputs."""
    written: list[Any]
    """The new value of each overwritten argument: an array, a list or None."""


class Node:
    """The calls with the same shapes, dtypes, fixed arguments and policy."""

    def __init__(self, operator: Operator, values: list[Any], policy: Policy) -> None:
        self.operator, self.values, self.policy = operator, values, policy
        self.contract = contract = operator.folder.contract
        self.outputs = contract.infer(values)
        for name, output in zip(contract.outputs, self.outputs, strict=True):
            if output is not None and output.strides is not None:
                raise Error(
                    f"{contract.name} cannot be called from JAX, whose arrays have no dim_order",
                    found=f"{name} has dim_order={output.dim_order}",
                )
        self.results = script.results(contract, values, self.outputs)
        self.records: dict[str, scope.Record] = {}
        """What was chosen on each platform that this has been compiled for."""
        self._numbers = [index for index, value in enumerate(values) if type(value) is Variable]
        self._holders = [index for index in contract.holders if values[index] is not None]
        self.operand_names = [contract.names[index] for index in self._numbers + self._holders]

    def __repr__(self) -> str:
        return f"{self.operator.package}::{self.operator.name}"

    def flatten(self, operands: dict[str, Any]) -> list[Any]:
        """In the order of the custom call's inputs."""
        return [*jax.tree.leaves([operands[name] for name in self.operand_names])]

    def unflatten(self, results: Sequence[Any]) -> Results:
        contract, left = self.contract, iter(results)
        outputs = [None if output is None else next(left) for output in self.outputs]
        lengths = {name: next(left) for name in contract.bounded}
        new = contract.map_tensors(lambda _: next(left), self.values, contract.overwritten)
        return Results(outputs, lengths, [new[index] for index in contract.overwritten])

    def call_on(self, platform: str) -> Call:
        """XLA's buffers are contiguous, and the engine sees to their alignment."""
        views = self.contract.map_tensors(fresh, self.values)
        return Call(views, self.outputs, _device(platform))

    def custom_call(self, platform: str, *operands: Any) -> list[Any]:
        """Choose the kernel, and call it with exactly the contract's dtypes."""
        contract, operator, count = self.contract, self.operator, len(self._numbers)
        kernels = selection.kernels(operator, self.call_on(platform), self.policy)
        self.records[platform] = scope.Record(operator.name, operator.package, next(iter(kernels)))
        order = self._numbers + self._holders
        text = script.write_script(
            contract, self.values, self.outputs, kernels, order, count_cores()
        )
        inputs = [
            _as_number(operand, self.values[index].kind)
            for index, operand in zip(self._numbers, operands, strict=False)
        ]
        written = []
        tensors = contract.each_tensor(self.values)
        for (index, tensor), operand in zip(tensors, operands[count:], strict=True):
            if index in contract.overwritten:
                written.append(len(inputs))
            inputs.append(operand.astype(numpy_dtype(tensor.dtype)))
        first_written = len(self.results) - len(written)
        call = jax.ffi.ffi_call(
            _TARGET,
            [jax.ShapeDtypeStruct(each.shape, numpy_dtype(each.dtype)) for each in self.results],
            input_output_aliases={slot: first_written + i for i, slot in enumerate(written)},
        )
        return list(call(*inputs, numbers=np.int64(count), script=text))


def _as_number(operand: Any, kind: Kind) -> Any:
    if operand.ndim:  # It holds the 64 bits already.
        return operand
    return operand.astype(np.float64 if kind is Kind.FLOAT else np.int64)


def platform_of(device: Any) -> str:
    """JAX calls every GPU "gpu", and only its client knows the vendor."""
    return "cuda" if "cuda" in device.client.platform_version.lower() else str(device.platform)


def require_platform(platform: str) -> None:
    if platform not in PLATFORMS:
        raise Error(
            "under JAX, opforge's operators run on the CPU and on NVIDIA's GPUs only",
            found=f"a computation for {platform}",
        )


@functools.cache
def _device(platform: str) -> Device:
    require_platform(platform)
    size_plan_cache()
    handler = getattr(ctypes.CDLL(_caller.__file__), f"opforge_xla_{platform}")
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), PLATFORMS[platform])
    own = platforms.get(platform)
    if platform == "cpu":
        return Device("jax", platform, 0, own, None)
    first = jax.local_devices(backend=platform)[0]
    arch = own.parse_arch(first.compute_capability)
    return Device("jax", platform, first.local_hardware_id, own, arch)
