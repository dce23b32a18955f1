"""Which gradients a PyTorch call should make in its forward pass."""

import torch

from opforge.frameworks.torch import compat
from opforge.runtime import plugins, registry

from .chunks import has_wide_products

_GROWN = (
    "linear_cross_entropy",
    "linear_cross_entropy_backward",
    "linear_cross_entropy_bias_backward",
)


def wanted(hidden: object, weight: object, bias: object, reduction: str) -> str:
    """Invalid arguments give "none", and the operator then says what is wrong with them."""
    if not (isinstance(hidden, torch.Tensor) and hidden.ndim and torch.is_grad_enabled()):
        return "none"
    if compat.transform_active() or not _suits(hidden.device.type, hidden.dtype):
        return "none"
    if not any(isinstance(each, torch.Tensor) and each.requires_grad for each in (weight, bias)):
        return "hidden" if hidden.requires_grad else "none"
    return "none" if reduction == "none" else "all"


@compat.constant_when_compiled
def _suits(device_type: str, dtype: torch.dtype) -> bool:
    if torch.compiler.is_exporting() or compat.is_tracing():
        return False  # The program may never run backward.
    plugins.load_plugins()
    if any(addition.name in _GROWN for addition in registry.additions):
        return False  # One written without `precompute` would decline, and its user wants it.
    # Two products in float32 would take an accelerator longer than one more in 16 bits.
    return device_type == "cpu" or has_wide_products(device_type, dtype)
