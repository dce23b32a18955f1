"""Connects the engine to PyTorch: its tensors, its thread pool and the fast path's checks."""

import ctypes
import functools
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opforge.frameworks.torch import compat
from opforge.frameworks.torch.devices import OWN_DTYPES, own_dtype
from opforge.frameworks.versions import require
from opforge.runtime import _caller, scope

_FORKED_WITHOUT_EXEC = 0x40
"""PF_FORKNOEXEC, among the flags in /proc/self/stat."""


class Observers(NamedTuple):
    """Tests for what must see a call in the dispatcher, such as a mode, autocast or a tracer."""

    always: tuple[Any, ...]
    keyed: tuple[Any, ...]
    """Those that work by changing the thread's dispatch keys."""


_MODES = (compat.dispatch_mode_active, compat.transform_active)
_UNKEYED = (compat.FORWARD_MODE, compat.function_mode_active, compat.PROFILER)
OBSERVERS = Observers(_UNKEYED, (*_MODES, compat.is_tracing, compat.autocast_active))
BESIDES_AUTOCAST = Observers(_UNKEYED, (*_MODES, compat.is_tracing))
BELOW_AUTOGRAD = Observers((compat.FORWARD_MODE,), _MODES)
"""For a call that has come as far as the dispatcher's autograd key."""


def exporting_onnx() -> bool:
    onnx = sys.modules.get("torch.onnx")
    return onnx is not None and bool(onnx.is_in_onnx_export())


@functools.cache
def attach() -> "_caller.Host":
    require("PyTorch", "torch")
    if variable := compat.dispatch_keys_variable():
        _caller.watch_keys(*variable)
    return _caller.host(
        torch.Tensor,
        _describe,
        OWN_DTYPES,
        scope.current.get,
        copy,
        lambda output, length: output.resize_(length, *output.shape[1:]),
        torch.autograd.graph.increment_version,
        torch.get_num_threads,
        getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),  # From 2.10.
        _parallel_loop(),
        _was_forked(),
    )


def gate(
    site: "_caller.Site",
    observers: Observers,
    observed: Callable[..., Any],
    differentiable: Callable[..., Any],
) -> Callable[..., Any]:
    plain = (torch.nn.Parameter, torch.Tensor.is_neg, torch.is_grad_enabled)
    return _caller.gate(
        site, observed, differentiable, observers.always, observers.keyed, *plain
    ).call


def copy(to: torch.Tensor, source: torch.Tensor) -> None:
    """Unseen by autograd, but for the version counter."""
    to.detach().copy_(source.detach())


_serial = itertools.count()
_device_numbers: dict[torch.device, tuple[int, int]] = {}


def _describe(tensor: torch.Tensor) -> Any:
    """Here a device's numbers only tell it from the others."""
    if (device := tensor.device) not in _device_numbers:
        if device.type == "meta":
            raise TypeError("it has no memory")
        _device_numbers[device] = -1, next(_serial)
    dtype = OWN_DTYPES.get(tensor.dtype) or own_dtype(tensor.dtype)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), dtype, *_device_numbers[device]


def _parallel_loop() -> tuple[int, int]:
    """PyTorch's stable C interface has these from 2.10."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
        return _address(library.torch_parallel_for), _address(library.torch_get_num_threads)
    except (OSError, AttributeError):
        return 0, 0


def _address(function: "ctypes._NamedFuncPointer") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _was_forked() -> bool:
    """Whether a fork came before we could watch for one. The parent's pool may be half here."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
