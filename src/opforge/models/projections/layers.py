"""What a linear layer holds at this moment, with or without an adapter, and which calls suit it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.frameworks.torch import compat
from opforge.models.linear import is_plain_linear
from opforge.models.products import ATTRIBUTE, Products
from opforge.models.projections.adapters import is_adapted, parts_of
from opforge.models.tracing.origins import is_unobserved

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN = (Tensor, torch.nn.Parameter)


class Layer(NamedTuple):
    """x @ weight.T + bias + scaling * dropout(x) @ a.T @ b.T"""

    weight: Tensor
    bias: Tensor | None
    a: Tensor | None = None
    b: Tensor | None = None
    scaling: float = 1.0
    dropout: float = 0.0
    products: Products | None = None


def is_projection(module: Any) -> bool:
    """Whether it is worth asking `read` at each call."""
    return isinstance(module, torch.nn.Linear) or is_adapted(module)


def read(module: Any) -> Layer | str:
    """What a call of the module computes, or why it has to be called."""
    if not is_adapted(module):
        return _linear(module) or "it is not a plain Linear without hooks"
    if not is_unobserved(module):
        return "it has hooks, or something else has replaced its forward"
    if isinstance(parts := parts_of(module), str):
        return _kind_of_adapter(module) or parts
    if (base := _linear(parts.base)) is None:
        return "its base layer is not a plain Linear without hooks"
    if parts.a is None:
        return base
    a, b = _factor(parts.a), _factor(parts.b)
    if a is None or b is None:
        return "its A and B are not plain Linears without hooks or biases"
    if type(parts.scaling) not in (int, float) or parts.dropout == 1:
        return "its scaling is not a number, or its dropout leaves nothing"
    return Layer(base.weight, base.bias, a, b, parts.scaling, parts.dropout)


def _kind_of_adapter(module: Any) -> str | None:
    """A plainer reason than the one at which the trace stopped. It decides nothing."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return "it is not LoRA on a torch.nn.Linear"
    variants = getattr(module, "lora_variant", {})
    active = [type(variants[name]).__name__ for name in module.active_adapters if name in variants]
    return f"it uses PEFT's {active[0]}" if active else None


def _linear(module: Any) -> Layer | None:
    if not is_plain_linear(module):
        return None
    return Layer(module.weight, module.bias, products=module.__dict__.get(ATTRIBUTE))


def _factor(module: Any) -> Tensor | None:
    return module.weight if is_plain_linear(module) and module.bias is None else None


def is_plain(tensor: Any) -> bool:
    return type(tensor) in _PLAIN and tensor.dtype in _FLOATS and tensor.layout is torch.strided


def dtype_for(x: Any) -> torch.dtype | None:
    """The dtype of a product with x. None if this call is not for an autograd.Function."""
    if not is_plain(x) or x.is_nested or x.is_meta or not (x.ndim and x.numel()):
        return None
    if compat.transform_active() or compat.forward_mode_active():
        return None
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def suits(layer: Layer, x: Tensor, width: int) -> bool:
    """For rows of this width, with the dtype of x."""
    # Only now, since between calls FSDP's parameters are DTensors.
    for each in layer[:4]:
        if each is not None and not is_plain(each):
            return False
    if layer.weight.shape[1:] != (width,):
        return False
    if torch.is_autocast_enabled(x.device.type):
        return True
    dtype = x.dtype
    if layer.weight.dtype is not dtype or (layer.bias is not None and layer.bias.dtype != dtype):
        return False
    if layer.a is None or layer.b is None:
        return True
    # bfloat16 has the range of float32. float16 would flush a young adapter's values to zero.
    wider = dtype is torch.bfloat16 and layer.a.dtype is torch.float32
    return layer.a.dtype is layer.b.dtype and (layer.a.dtype is dtype or wider)
