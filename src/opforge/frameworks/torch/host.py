"""Lends PyTorch's tensors, observers and threads to the compiled caller."""

import ctypes
import functools
import sys
from pathlib import Path

import torch
from torch.autograd import forward_ad

from opforge.errors import Error
from opforge.frameworks.torch.devices import OWN_DTYPES
from opforge.runtime import _caller, scope
from opforge.runtime.settings import size_plan_cache

_FORKED_WITHOUT_EXEC = 0x40
"""PF_FORKNOEXEC, among the flags in /proc/self/stat."""


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def exporting_onnx() -> bool:
    onnx = sys.modules.get("torch.onnx")
    return onnx is not None and bool(onnx.is_in_onnx_export())


def forward_mode_possible() -> bool:
    """A traced graph enters a dual level without telling Python."""
    return (
        forward_mode_active()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


@functools.cache
def attach() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
        raise Error("this PyTorch is too old", needs="2.11 or later", found=torch.__version__)
    size_plan_cache()
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    _caller.attach(
        torch.Tensor.__dlpack_c_exchange_api__,
        torch.Tensor,
        torch.nn.Parameter,
        OWN_DTYPES,
        (
            torch._C._len_torch_dispatch_stack,
            torch._C._is_torch_function_mode_enabled,
            torch._C._are_functorch_transforms_active,
            torch._C._is_tracing,
            torch._C._is_any_autocast_enabled,
            torch._C._autograd._profiler_enabled,
            forward_mode_active,
        ),
        torch.Tensor.is_neg,
        torch.is_grad_enabled,
        "requires_grad",
        scope.current.get,
        _address(library.torch_parallel_for),
        _address(library.torch_get_num_threads),
        _was_forked(),
    )


def _address(function: "ctypes._NamedFuncPointer") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _was_forked() -> bool:
    """Whether a fork came before we could watch for one. The parent's pool may be half here."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
