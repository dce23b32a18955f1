"""Decides, call by call, whether a module's linear layers run in FP8."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.errors import Error
from opforge.models.fp8 import functions
from opforge.models.plans import own_forward
from opforge.models.products import ATTRIBUTE
from opforge.models.projections.layers import Layer, dtype_for, is_plain, suits

_UNSUITED = "a call ran its own code, because its tensors do not suit the FP8 products"


@functools.cache
def require_fp8(device: torch.device) -> None:
    """The CPU passes: it runs the operators' references, which round in the same way."""
    if device.type in ("cpu", "meta"):
        return
    found = str(device)
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) >= (8, 9) and not torch.version.hip:
            return
        found = f"{torch.cuda.get_device_name(device)}, of compute capability {major}.{minor}"
    raise Error(
        'matmul="fp8" has no FP8 products for this device',
        needs="an NVIDIA GPU of compute capability 8.9 or later, such as an L4 or an H100",
        found=found,
        fix="call accelerate without matmul",
    )


@torch.compiler.assume_constant_result
def _passes(device: torch.device) -> bool:
    require_fp8(device)
    return True


class Fp8Products:
    """The Products of the linear layers that are children of one module."""

    def __init__(self, parent: torch.nn.Module) -> None:
        self._parent = parent
        self.ran = False
        self.declined = ""
        """Why a call in training did not use FP8, if there has been one."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fp8Products":
        """A copy of one layer, as in PEFT's modules_to_save, still follows its parent's mode."""
        return Fp8Products(memo.get(id(self._parent), self._parent))

    def linears(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> Sequence[Tensor] | None:
        if len(weights) > functions.GROUP or (dtype := self._dtype(x, weights)) is None:
            return None
        return functions.linears(x, weights, biases, dtype)  # type: ignore[no-any-return]

    def mlp(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], kind: str
    ) -> Tensor | None:
        if kind != "silu" or biases[0] is not None or biases[1] is not None:
            return None
        dtype = self._dtype(x, weights)
        return None if dtype is None else functions.swiglu_mlp(x, weights, biases[2], dtype)

    def forward(self, linear: torch.nn.Linear, x: Any) -> Tensor | None:
        """For a layer that is called, rather than run by its parent's code."""
        if not (self._parent.training and linear.weight.requires_grad):
            return None
        weight, bias = linear.weight, linear.bias
        if torch.compiler.is_compiling():
            return self._traceable(x, weight, bias)
        plain = dtype_for(x) and is_plain(weight) and (bias is None or is_plain(bias))
        if not (plain and suits(Layer(weight, bias), x, x.shape[-1])):
            self.declined = _UNSUITED
            return None
        outs = self.linears(x, [weight], [bias])
        return outs[0] if outs else None

    def _traceable(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if not (is_plain(x) and is_plain(weight)):
            self.declined = _UNSUITED
            return None
        _passes(x.device)
        self.ran = True
        return functions.traceable_linear(x, weight, bias)

    def _dtype(self, x: Tensor, weights: Sequence[Tensor]) -> torch.dtype | None:
        # Not whether gradients are on: reentrant checkpointing runs the same call both ways.
        if not self._parent.training:
            return None
        if not all(each.requires_grad and each.dtype is weights[0].dtype for each in weights):
            return None
        require_fp8(x.device)
        self.ran = True
        return dtype_for(x)


def forward(_: None, linear: torch.nn.Linear, /, *args: Any, **kwargs: Any) -> Any:
    products, given = vars(linear).get(ATTRIBUTE), (*args, *kwargs.values())
    if products and len(given) == 1 and (out := products.forward(linear, *given)) is not None:
        return out
    return own_forward(linear, *args, **kwargs)


vars(forward)["opforge_forward"] = True
