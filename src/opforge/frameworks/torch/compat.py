"""Every private name of PyTorch's that opforge uses, each with a slower public fallback.

Nothing else in the package may use one.
"""

import contextlib
import ctypes
import dataclasses
import functools
import os
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, or_
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad, profiler

from opforge.errors import Error
from opforge.frameworks.private import PrivateNames
from opforge.platforms import TorchDevice

private = PrivateNames(torch)


def _perhaps() -> bool:
    return True


# Whether a mode, transform or tracer is active. Where that cannot be known, the answer is yes.
dispatch_mode_active = private("_C._len_torch_dispatch_stack", _perhaps)
function_mode_active = private("_C._is_torch_function_mode_enabled", _perhaps)
transform_active = private("_C._are_functorch_transforms_active", _perhaps)
autocast_active = private("_C._is_any_autocast_enabled", _perhaps)
is_tracing = private("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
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


_mode_of = private("_C._get_dispatch_mode")
_fake_mode = private("_C._TorchDispatchModeKey.FAKE")


def forward_mode_possible() -> bool:
    """A traced graph enters a dual level without telling Python."""
    known = _mode_of is not None and _fake_mode is not None
    traced = _mode_of(_fake_mode) is not None if known else dispatch_mode_active()
    return bool(traced or forward_mode_active() or transform_active())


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


def constant_when_compiled(function: Any) -> Any:
    """torch.compiler.assume_constant_result, less its import of Dynamo, which takes seconds.

    Were the mark renamed, Dynamo would trace the function or break the graph at it.
    """
    function._dynamo_marked_constant = True
    return function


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
# Compiled autograd asks every node for this, which only the plain Function has.
if _node_key := private("autograd.Function._compiled_autograd_key"):
    Function = type("Function", (Function,), {"_compiled_autograd_key": staticmethod(_node_key)})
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


def _copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


copy_each = private("_foreach_copy_", _copy_each)
untracked_view = private("ops.aten._unsafe_view.default", lambda x, shape: x.view(shape).clone())
"""A view that autograd takes for a new tensor."""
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


_top_saving_hooks = private("_C._autograd._top_saved_tensors_default_hooks")


def saving_context() -> object:
    """Equal for two calls under the same saved_tensors_hooks, as in one checkpointed region."""
    if _top_saving_hooks is None:
        return object()
    hooks = _top_saving_hooks(False)
    return hooks and id(hooks[0])  # The hook itself would keep the region's tensors alive.


# For models. A module whose hooks cannot be read is taken to have one, and so is left unchanged.
module_call = private("nn.Module._wrapped_call_impl", torch.nn.Module.__call__)
builtin_linear = private("_C._nn.linear")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_has_hooks = None not in [private(name, root=torch.nn.Module()) for name in _HOOKS]
_global_hooks = [private(f"nn.modules.module._global{name}", True) for name in _HOOKS[:2]]


def has_hooks(module: Any) -> bool:
    return not _has_hooks or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def forward_hooks(module: Any) -> Any:
    """Those that run after its forward. None if any runs before, or there is no telling."""
    return module._forward_hooks.values() if _has_hooks and not module._forward_pre_hooks else None


version: Callable[[torch.Tensor], object] = (
    attrgetter("_version") if private("Tensor._version") else lambda tensor: object()
)
"""Equals an earlier answer only if the tensor has not been written since."""
children: Callable[[Any], Any] = (
    attrgetter("_modules")
    if private("_modules", root=torch.nn.Module()) is not None
    else lambda module: dict(module.named_children())
)


def has_global_forward_hooks() -> bool:
    return any(_global_hooks)


def end_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """After a failed capture. Without it, the pool's memory is not used again."""
    private("_C._cuda_endAllocateToPool", lambda *_: None)(device.index, pool)


# For the library. An implementation whose function is None declines.
_ATTENTION = (
    "flash_attention_for_cpu",
    "flash_attention",
    "cudnn_attention",
    "efficient_attention",
)
attention = SimpleNamespace(
    choose=private("_fused_sdp_choice"),
    **{
        name + direction: private(f"ops.aten._scaled_dot_product_{name}{direction}")
        for name in _ATTENTION
        for direction in ("", "_backward")
    },
)
grouped_mm = getattr(torch.nn.functional, "grouped_mm", None) or private("_grouped_mm")
scaled_mm = private("_scaled_mm")
addmm_activation = private("_addmm_activation")
is_fake = private("torch._subclasses.fake_tensor:is_fake", lambda tensor: _seem_fake([tensor]))


def _default_group(name: str) -> Any:
    world: Any = torch.distributed.group.WORLD
    if name != world.group_name:
        raise Error("with this PyTorch, opforge can use only the default process group")
    return world


process_group: Callable[[str], Any] = _default_group
if torch.distributed.is_available():
    process_group = private("distributed.distributed_c10d._resolve_process_group", _default_group)

# For verify, bench and counting FLOPs.
without_modes = private("utils._python_dispatch._disable_current_modes", contextlib.nullcontext)


def dispatch_mode_class() -> Any:
    """PyTorch's manual shows it under this private path, and its FLOP counter imports it too."""
    return private("utils._python_dispatch.TorchDispatchMode") or pkgutil.resolve_name(
        "torch.utils.flop_counter:TorchDispatchMode"
    )


def keeping_saved_buffers() -> Any:
    """A context manager. A compiled backward pass that reuses its saved buffers runs only once."""
    patch = private("torch._functorch.config:patch", lambda **_: contextlib.nullcontext())
    return patch(donated_buffer=False)
