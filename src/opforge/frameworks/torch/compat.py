"""Every private name of PyTorch's that opforge uses, each with a slower public way round.

Nothing else in the package may use one. They are looked up once, and a missing one is logged.
"""

import contextlib
import dataclasses
import functools
import importlib
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from opforge.platforms import TorchDevice

looked_up: list[str] = []
missing: list[str] = []


def _private(path: str, public: Any = None, root: Any = None) -> Any:
    """What `path` names, as attributes of torch or as "MODULE:NAME", or else `public`."""
    looked_up.append(path)
    module, _, names = path.rpartition(":")
    try:
        start = importlib.import_module(module) if module else root or torch
        return functools.reduce(getattr, names.split("."), start)
    except (ImportError, AttributeError):
        if not missing:
            logging.getLogger("opforge").warning(
                "opforge: PyTorch %s has no %s, so some calls take a slower path; a newer opforge "
                "may know this PyTorch",
                torch.__version__,
                path,
            )
        missing.append(path)
        return public


def _perhaps() -> bool:
    return True


# What may be watching calls. Where there is no telling, the answer is yes.
dispatch_mode_active = _private("_C._len_torch_dispatch_stack", _perhaps)
function_mode_active = _private("_C._is_torch_function_mode_enabled", _perhaps)
transform_active = _private("_C._are_functorch_transforms_active", _perhaps)
autocast_active = _private("_C._is_any_autocast_enabled", _perhaps)
profiler_active = _private("_C._autograd._profiler_enabled", _perhaps)
is_tracing = _private("_C._is_tracing", torch.jit.is_tracing)
_has_dual_levels = _private("autograd.forward_ad._current_level") is not None


def forward_mode_active() -> bool:
    return not _has_dual_levels or forward_ad._current_level >= 0


def forward_mode_possible() -> bool:
    """A traced graph enters a dual level without telling Python."""
    return bool(forward_mode_active() or transform_active() or dispatch_mode_active())


def is_transformed(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether these tensors are being handled inside one of torch.func's transforms."""
    if transform_active is not _perhaps:
        return bool(transform_active())
    return any(torch.func.debug_unwrap(tensor) is not tensor for tensor in tensors)


def _seem_fake(tensors: Sequence[Any]) -> bool:
    return any(type(each).__name__ in ("FakeTensor", "FunctionalTensor") for each in tensors)


are_fake: Callable[[Sequence[Any]], Any] = _private("torch._guards:detect_fake_mode", _seem_fake)
"""Whether these tensors have no values, since a program is being traced."""

# The autograd kernel. The plain Function's apply costs microseconds more, and neither it nor a
# second operator, which is the public way to get past one's own kernel, works under torch.func.
_single_level = _private("autograd.function._SingleLevelFunction")
inside_transform = _private("torch._functorch.utils:enable_single_level_autograd_function")
forward_grad_enabled = _private("autograd.forward_ad._set_fwd_grad_enabled")
_below_autograd = _private("_C._AutoDispatchBelowAutograd")
_after_autograd = _private("_C._after_autograd_keyset")
Function: Any = _single_level or torch.autograd.Function
can_redispatch = _below_autograd is not None and _after_autograd is not None
nodes_work_in_transforms = bool(
    _single_level and inside_transform and forward_grad_enabled and can_redispatch
)


def redispatch(op: Any, keys: Any, *args: Any) -> Any:
    """Go on from an autograd kernel. Only if `can_redispatch`."""
    with _below_autograd():
        return op.redispatch(keys & _after_autograd, *args)


_exclude_keys = _private("_C._ExcludeDispatchKeyGuard")
_key_set = _private("_C.DispatchKeySet")
_keys = _private("_C.DispatchKey")


def without_autocast(key: str, device: torch.device) -> Any:
    """A context manager, for the kernel of that dispatch key."""
    if _exclude_keys and _key_set and _keys:
        return _exclude_keys(_key_set(getattr(_keys, key)))
    return torch.autocast(device.type, enabled=False)


def _same_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def _guard(condition: Any) -> None:
    """What cannot be decided while tracing is taken on trust."""
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        raise RuntimeError("a condition on sizes does not hold")


shares_memory = _private("_C._is_alias_of", _same_storage)
may_be_view = _private("Tensor._is_view", lambda tensor: True)
check = _private("_check", _guard)
"""Assume a condition on symbolic sizes. Raises RuntimeError if it cannot hold."""
empty_strided_cpu = _private("_C._dynamo.guards._empty_strided_cpu")
_schemas = _private("_C._jit_get_schemas_for_operator")
_parse_schema = _private("_C.parse_schema")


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
        stream=_private("_C._cuda_getCurrentRawStream", public.stream, torch),
        capturing=_private("_C._cuda_isCurrentStreamCapturing", public.capturing, torch),
        current_index=index and _private("_C._cuda_getDevice", index, torch),
        empty_strided=_private("_C._dynamo.guards._empty_strided_cuda", None, torch),
    )
