"""Every private name of PyTorch's that opforge uses, each with a slower public way round.

Nothing else in the package may use one.
"""

import contextlib
import ctypes
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from operator import or_
from typing import Any

import torch
from torch.autograd import forward_ad, profiler

from opforge.frameworks.private import PrivateNames
from opforge.platforms import TorchDevice

private = PrivateNames(torch)


def _perhaps() -> bool:
    return True


# What may be watching calls. Where there is no telling, the answer is yes.
dispatch_mode_active = private("_C._len_torch_dispatch_stack", _perhaps)
function_mode_active = private("_C._is_torch_function_mode_enabled", _perhaps)
transform_active = private("_C._are_functorch_transforms_active", _perhaps)
autocast_active = private("_C._is_any_autocast_enabled", _perhaps)
is_tracing = private("_C._is_tracing", torch.jit.is_tracing)
_has_dual_levels = private("autograd.forward_ad._current_level") is not None
_has_profiler_flag = private("autograd.profiler._is_profiler_enabled") is not None
# The same for the compiled gate, which reads a variable in less time than a call would take.
FORWARD_MODE = (vars(forward_ad), "_current_level", -1) if _has_dual_levels else _perhaps
PROFILER = (vars(profiler), "_is_profiler_enabled", False) if _has_profiler_flag else _perhaps

_C10 = os.path.join(os.path.dirname(torch.__file__), "lib/libc10.so")
_KEYS_VARIABLE = "_ZN3c104impl26raw_local_dispatch_key_setE"
_has_keys_variable = os.path.exists(_C10) and private(_KEYS_VARIABLE, root=ctypes.CDLL(_C10))


def forward_mode_active() -> bool:
    return not _has_dual_levels or forward_ad._current_level >= 0


def forward_mode_possible() -> bool:
    """A traced graph enters a dual level without telling Python."""
    return bool(forward_mode_active() or transform_active() or dispatch_mode_active())


def dispatch_keys_variable() -> tuple[bytes, str] | None:
    """The library and the symbol of each thread's changes to the dispatch keys.

    Reading that takes the place of four questions, which are a sixth of a small call.
    """
    if not _has_keys_variable:
        return None
    words = (ctypes.c_uint64 * 2).in_dll(ctypes.CDLL(_C10), _KEYS_VARIABLE)
    enabled, seen = torch.is_autocast_enabled("cpu"), set()
    for state in (not enabled, enabled):  # Has it still its meaning?
        torch.set_autocast_enabled("cpu", state)
        seen.add(bytes(words))
    return (os.fsencode(_C10), _KEYS_VARIABLE) if len(seen) == 2 else None


def is_transformed(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether these tensors are being handled inside one of torch.func's transforms."""
    if transform_active is not _perhaps:
        return bool(transform_active())
    return any(torch.func.debug_unwrap(tensor) is not tensor for tensor in tensors)


def _seem_fake(tensors: Sequence[Any]) -> bool:
    return any(type(each).__name__ in ("FakeTensor", "FunctionalTensor") for each in tensors)


are_fake: Callable[[Sequence[Any]], Any] = private("torch._guards:detect_fake_mode", _seem_fake)
"""Whether these tensors have no values, since a program is being traced."""

# The autograd kernel. The plain Function's apply costs microseconds more, and neither it nor a
# second operator, which is the public way to get past one's own kernel, works under torch.func.
_single_level = private("autograd.function._SingleLevelFunction")
inside_transform = private("torch._functorch.utils:enable_single_level_autograd_function")
forward_grad_enabled = private("autograd.forward_ad._set_fwd_grad_enabled")
_below_autograd = private("_C._AutoDispatchBelowAutograd")
_after_autograd = private("_C._after_autograd_keyset")
Function: Any = _single_level or torch.autograd.Function
can_redispatch = _below_autograd is not None and _after_autograd is not None
nodes_work_in_transforms = bool(
    _single_level and inside_transform and forward_grad_enabled and can_redispatch
)


def redispatch(op: Any, keys: Any, *args: Any) -> Any:
    """Go on from an autograd kernel. Only if `can_redispatch`."""
    with _below_autograd():
        return op.redispatch(keys & _after_autograd, *args)


AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastPrivateUse1")
_exclude_keys = private("_C._ExcludeDispatchKeyGuard")
_key_set = private("_C.DispatchKeySet")
_keys = private("_C.DispatchKey")
_autocast_keys = None
if _exclude_keys and _key_set and _keys:
    _autocast_keys = functools.reduce(or_, (_key_set(getattr(_keys, k)) for k in AUTOCAST_KEYS))


def without_autocast(tensor: torch.Tensor) -> Any:
    """A context manager that turns autocast off, at least for this tensor's device."""
    if _autocast_keys is None:
        return torch.autocast(tensor.device.type, enabled=False)
    return _exclude_keys(_autocast_keys)


def _same_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def _guard(condition: Any) -> None:
    """What cannot be decided while tracing is taken on trust."""
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        raise RuntimeError("a condition on sizes does not hold")


shares_memory = private("_C._is_alias_of", _same_storage)
may_be_view = private("Tensor._is_view", lambda tensor: True)
check = private("_check", _guard)
"""Assume a condition on symbolic sizes. Raises RuntimeError if it cannot hold."""
empty_strided_cpu = private("_C._dynamo.guards._empty_strided_cpu")
_schemas = private("_C._jit_get_schemas_for_operator")
_parse_schema = private("_C.parse_schema")


def is_defined(namespace: str, name: str) -> bool:
    if _schemas:
        return bool(_schemas(f"{namespace}::{name}"))
    return hasattr(getattr(torch.ops, namespace), name)


def parses(schema: str) -> bool:
    with contextlib.suppress(RuntimeError):
        if _parse_schema:
            return bool(_parse_schema(schema))
        library = torch.library.Library("opforge_trial", "FRAGMENT")  # Undone when it is dropped.
        return bool(library.define(schema))
    return False


def quicker_cuda(public: TorchDevice, torch: Any) -> TorchDevice:
    """Only a build for a GPU has these."""
    index = public.current_index
    return dataclasses.replace(
        public,
        stream=private("_C._cuda_getCurrentRawStream", public.stream, torch),
        capturing=private("_C._cuda_isCurrentStreamCapturing", public.capturing, torch),
        current_index=index and private("_C._cuda_getDevice", index, torch),
        empty_strided=private("_C._dynamo.guards._empty_strided_cuda", None, torch),
    )
