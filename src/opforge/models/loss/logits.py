"""Logits that are not computed unless something other than cross entropy needs them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from opforge import ops
from opforge.models.patterns.fusion import is_autocast, is_number

_CROSS_ENTROPY = functional.cross_entropy


class Product:
    """One call of the output projection, and what became of it."""

    def __init__(self, head: Any, hidden: torch.Tensor) -> None:
        self.head, self.hidden = head, hidden
        self.fused = False
        self.computed = False


class Logits:
    """outer * tanh(inner * product) if capped, else inner * product, with the rows rearranged.

    The model's own code scales, caps and reshapes this as it would a tensor. Whatever else it does
    is done to the real logits, which are computed by replaying those steps.
    """

    def __init__(self, product: Product, dtype: torch.dtype) -> None:
        self.product = product
        self.hidden = product.hidden
        self.dtype = dtype
        self.inner, self.outer, self.capped = 1.0, 1.0, False
        self._origin: tuple[Logits, Callable[[Any], Any]] | None = None
        self._real: Any = None

    def real(self) -> Any:
        if self._real is None:
            self.product.computed = True
            if self._origin is None:
                self._real = self.product.head(self.product.hidden)
            else:
                self._real = self._origin[1](self._origin[0].real())
        return self._real

    def _then(self, step: Callable[[Any], Any], **changes: Any) -> Any:
        if self.product.computed:  # They may since have been edited in place.
            return step(self.real())
        later = Logits(self.product, changes.get("dtype", self.dtype))
        later.hidden = changes.get("hidden", self.hidden)
        later.inner = changes.get("inner", self.inner)
        later.outer = changes.get("outer", self.outer)
        later.capped = changes.get("capped", self.capped)
        later._origin = (self, step)
        return later

    def _times(self, factor: Any, step: Callable[[Any], Any]) -> Any:
        if not (is_number(factor) and 0 < factor < math.inf):
            return step(self.real())
        if self.capped:
            return self._then(step, outer=self.outer * factor)
        return self._then(step, inner=self.inner * factor)

    def __mul__(self, factor: Any) -> Any:
        return self._times(factor, lambda real: real * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        factor = 1 / divisor if is_number(divisor) and divisor else None
        return self._times(factor, lambda real: real / divisor)

    def tanh(self) -> Any:
        return self.real().tanh() if self.capped else self._then(torch.tanh, capped=True)

    def float(self) -> Any:
        return self._then(lambda real: real.float(), dtype=torch.float32)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            if args[0] is torch.float32:
                return self.float()
            if args[0] is self.dtype or (type(args[0]) is torch.device and args[0] == self.device):
                return self
        return self.real().to(*args, **kwargs)

    def contiguous(self) -> Any:
        return self._then(lambda real: real.contiguous())

    def reshape(self, *sizes: Any) -> Any:
        if len(sizes) != 2 or sizes[0] != -1 or sizes[1] != self.shape[-1]:
            return self.real().reshape(*sizes)
        rows = self.hidden.reshape(-1, self.hidden.shape[-1])
        return self._then(lambda real: real.reshape(*sizes), hidden=rows)

    view = reshape

    def __getitem__(self, index: Any) -> Any:
        every_class = type(index) is tuple and type(index[-1]) is slice and index[-1] == slice(None)
        if every_class and all(each is ... or type(each) is slice for each in index):
            return self._then(lambda real: real[index], hidden=self.hidden[index])
        return self.real()[index]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.product.head.weight.shape[0]))

    @property
    def scale(self) -> Any:
        """This and soft_cap are the operators' arguments."""
        return self.inner * self.outer

    @property
    def soft_cap(self) -> Any:
        return self.outer if self.capped else None

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.real(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and type(args[0]) is Logits:
            if function is torch.tanh and not kwargs:
                return args[0].tanh()
            if function is _CROSS_ENTROPY and (loss := _loss(*args, **kwargs)) is not None:
                return loss
        return function(
            *made_real(args), **{name: made_real(each) for name, each in kwargs.items()}
        )


def made_real(value: Any) -> Any:
    if isinstance(value, Logits):
        return value.real()
    return type(value)(map(made_real, value)) if type(value) in (tuple, list) else value


def _on_real(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.real(), name)(*made_real(args))


_OPERATORS = "add radd iadd sub rsub isub rtruediv neg pow matmul lt le gt ge eq ne len setitem"
for _name in _OPERATORS.split():
    setattr(Logits, f"__{_name}__", _on_real(f"__{_name}__"))


def _loss(
    logits: Logits,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    hidden, head = logits.hidden, logits.product.head
    if logits.product.computed:
        return None
    if weight is not None or size_average is not None or reduce is not None:
        return None
    if hidden.ndim != 2 or target.dtype is not torch.int64 or target.shape != hidden.shape[:1]:
        return None
    logits.product.fused = True
    terms = head.bias, logits.scale, logits.soft_cap, label_smoothing
    loss = ops.linear_cross_entropy(hidden, head.weight, target, ignore_index, reduction, *terms)
    return loss if is_autocast(hidden) else loss.to(logits.dtype)
