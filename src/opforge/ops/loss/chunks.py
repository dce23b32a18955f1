"""A part of the logits, and what the passes over it read and write."""

from dataclasses import dataclass, fields, replace
from typing import Any, Protocol, TypeVar

import torch

ROW_MULTIPLE = 16
"""Rows of products, and the bias, are padded to this, so that every access is a whole vector."""

_Record = TypeVar("_Record", "Summary", "Slopes")


@dataclass(frozen=True)
class Chunk:
    """Some tokens' products with some classes, and what turns them into logits."""

    products: torch.Tensor
    target: torch.Tensor
    first: int
    """The class of the first column. The bias starts there too."""
    bias: torch.Tensor | None
    scale: float
    soft_cap: float | None


@dataclass(frozen=True)
class Summary:
    """What is wanted of each token's logits."""

    normaliser: torch.Tensor
    picked: torch.Tensor
    """The target's logit, or NaN for a target out of range."""
    total: torch.Tensor | None = None
    """The sum of the logits, for label smoothing."""
    entropy: torch.Tensor | None = None
    correct: torch.Tensor | None = None


@dataclass(frozen=True)
class Slopes:
    """The gradient of each token's loss by its logits is

    softmax * (1 + 2 * z_loss * normaliser) - on_target * is_target - on_all.
    """

    normaliser: torch.Tensor
    upstream: torch.Tensor
    z_loss: float = 0.0
    on_target: float = 1.0
    on_all: float = 0.0
    entropy: torch.Tensor | None = None
    entropy_upstream: torch.Tensor | None = None


class Passes(Protocol):
    """The work between the matrix products: passes_torch or passes_triton."""

    def summarise(self, chunk: Chunk, summary: Summary, slopes: Slopes | None) -> None:
        """Of a chunk that has every class. Given slopes, it then differentiates."""

    def differentiate(self, chunk: Chunk, slopes: Slopes) -> None:
        """Overwrite the products with the gradient by products * scale."""

    def multiply(self, source: torch.Tensor, factor: torch.Tensor, out: torch.Tensor) -> None:
        """By a factor with no axes, rounding once."""


def of_tokens(record: _Record, tokens: slice) -> _Record:
    values = {each.name: getattr(record, each.name) for each in fields(record)}
    cut: dict[str, Any] = {k: v[tokens] for k, v in values.items() if torch.is_tensor(v)}
    return replace(record, **cut)


def padded(classes: int) -> int:
    return -(-classes // ROW_MULTIPLE) * ROW_MULTIPLE


@dataclass(frozen=True)
class Head:
    """A call's arguments, with one axis of tokens."""

    hidden: torch.Tensor
    weight: torch.Tensor
    target: torch.Tensor
    kept: torch.Tensor
    bias: torch.Tensor | None
    scale: float
    soft_cap: float | None

    @classmethod
    def of(
        cls,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        target: torch.Tensor,
        ignore_index: int,
        bias: torch.Tensor | None,
        scale: float,
        soft_cap: float | None,
    ) -> "Head":
        target, classes = target.view(-1).long(), len(weight)
        if bias is not None:
            wide = bias.detach().to(_wide(bias.dtype))
            bias = torch.nn.functional.pad(wide, (0, padded(classes) - classes))
        rows = hidden.detach().view(len(target), weight.shape[1])
        return cls(rows, weight.detach(), target, target != ignore_index, bias, scale, soft_cap)

    @property
    def wide(self) -> torch.dtype:
        return _wide(self.hidden.dtype)

    def chunk(self, tokens: slice, classes: slice, buffer: torch.Tensor) -> Chunk:
        hidden, weight = self.hidden[tokens], self.weight[classes]
        products = torch.mm(hidden, weight.T, out=buffer[: len(hidden), : len(weight)])
        bias = None if self.bias is None else self.bias[classes.start :]
        return Chunk(products, self.target[tokens], classes.start, bias, self.scale, self.soft_cap)

    def upstream(self, grad: torch.Tensor, reduction: str) -> torch.Tensor:
        """Each token's share of a result's gradient."""
        grad = grad.detach().view(-1) / (self.kept.sum() if reduction == "mean" else 1)
        return torch.where(self.kept, grad, 0).to(self.wide)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def has_wide_products(device_type: str, dtype: torch.dtype) -> bool:
    """Whether PyTorch can write the product of 16-bit matrices in float32."""
    if device_type != "cuda" or (torch.version.hip and torch.__version__ < "2.11"):
        return False
    return dtype == torch.bfloat16 or not torch.backends.cuda.matmul.allow_fp16_accumulation


def add_product(
    total: torch.Tensor, a: torch.Tensor, b: torch.Tensor, keep: bool, factor: float = 1.0
) -> None:
    """Put factor * a @ b in total, which may be wider. With `keep`, add it to what is there."""
    if total.dtype != a.dtype and has_wide_products(a.device.type, a.dtype):
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=int(keep), alpha=factor, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=int(keep), alpha=factor)
