"""Lives with the kernels that transformers swaps into a model, at loading and at each train().

Its default kernels give way to ours. One that the user chose stays.
"""

import sys
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any

from opforge.models.tracing.graph import Unproved
from opforge.models.tracing.program import Program

SWAPPING_METHODS = ("set_use_kernels", "reset_kernels")


def is_swappable(module: Any) -> bool:
    return hasattr(type(module), "kernel_layer_name")


def has_default_kernel(module: Any) -> bool:
    """Whether its forward is one that transformers chose for it unasked."""
    forward, repository = module.__dict__.get("forward"), module.__dict__.get("_kernel_repo")
    if repository is None or not isinstance(forward, MethodType) or hasattr(forward, "__wrapped__"):
        return False
    if forward.__qualname__ != f"{getattr(repository, 'layer_name', '')}.forward":
        return False
    mapping = sys.modules["transformers.integrations.hub_kernels"].get_kernel_mapping_transformers()
    return any(each is repository for each in _leaves(mapping.get(module.kernel_layer_name)))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        for item in value.values():
            yield from _leaves(item)
    else:
        yield value


def require_no_other_kernel(
    program: Program, module: Any, function: Any, path: str = "self"
) -> None:
    """Guard the module's own copy of a swappable function, or of all if `function` is None."""
    if function is not None:
        program.pin(f"{program.name(type(function))}.forward", type(function).forward)
        _require_unswapped(program, function, program.name(function))
    for name, copy in module.__dict__.get("_kernel_funcs", {}).items():
        if function is None or type(copy) is type(function):
            _require_unswapped(program, copy, f"{path}._kernel_funcs[{name!r}]")


def _require_unswapped(program: Program, function: Any, path: str) -> None:
    if "forward" not in function.__dict__:
        program.require(f"'forward' not in {path}.__dict__")
        return
    program.require(f"'forward' in {path}.__dict__")
    program.pin(f"{path}.forward.__func__", getattr(function.forward, "__func__", None))
    if not has_default_kernel(function):
        raise Unproved("has been swapped for another kernel")


def reinstall(installed: Iterable[tuple[Any, Any]]) -> None:
    """Give these modules their forwards back, where a swap has taken them."""
    for module, forward in installed:
        now = module.__dict__.get("forward")
        if now is not forward and (now is None or has_default_kernel(module) or _is_own(module)):
            module.forward = forward


def _is_own(module: Any) -> bool:
    return getattr(module.forward, "__func__", None) is type(module).forward


def swap(method: str, installed: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands on a model in place of each of the SWAPPING_METHODS."""
    try:
        return getattr(type(model), method)(model, *args, **kwargs)
    finally:
        reinstall(installed)
