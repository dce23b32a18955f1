"""Copies of the weights in 8 bits, with a scale for each output, kept up with the originals."""

import functools
from typing import Any

import torch

from opforge import ops
from opforge.models.generation import graphs
from opforge.models.generation.kernels import require_kernel
from opforge.models.generation.products import Matrices
from opforge.runtime import scope

_CHUNK_ELEMENTS = 2**22
"""Bounds the float32 temporaries."""


def size_bytes(originals: list[Matrices]) -> int:
    """A byte for each weight. Each output has a scale and a fingerprint, in float32."""
    return sum(w.numel() + 8 * len(w) for each in originals for w in each.weights)


class Int8Copies:
    """An edit through `.data` leaves no mark on a tensor, so changes are found by value.

    A matrix's fingerprint is its product with a fixed random vector, which costs one read of it.
    """

    def __init__(self) -> None:
        self._layout: Any = None
        self._checked: Any = None
        self._probe = self._fingerprint = torch.empty(0, device="cpu")
        self._copies: list[Matrices | None] = []

    @property
    def held_bytes(self) -> int:
        return size_bytes([each for each in self._copies if each])

    def of(self, originals: list[Matrices]) -> list[Matrices]:
        first = originals[0].weights[0]
        shapes = [[weight.shape for weight in each.weights] for each in originals]
        if (layout := (first.device, first.dtype, shapes)) != self._layout:
            self._layout, self._copies = None, [None] * len(originals)
            widest = max(each.weights[0].shape[1] for each in originals)
            generator = torch.Generator().manual_seed(0)
            self._probe = torch.randn(1, widest, generator=generator, device="cpu").to(first)
            self._fingerprint, self._layout = first.new_empty(0, dtype=torch.int32), layout

        if (checked := (layout, scope.current.get().policy_key)) != self._checked:
            require_kernel("decode_linear", self._probe_of(first.shape[1]), first)
            self._checked = checked
        parts = self._fingerprints(originals)
        # As bits, so that NaN equals itself.
        fingerprint = torch.cat(parts, 1)[0].view(torch.int32)
        if len(self._fingerprint) and not torch.equal(fingerprint, self._fingerprint):
            sizes = [part.numel() for part in parts]
            changed = (fingerprint != self._fingerprint).cpu().split(sizes)
            self._copies = [
                None if rows.any() else copy
                for rows, copy in zip(changed, self._copies, strict=True)
            ]
        self._fingerprint = fingerprint

        copies = []
        for index, original in enumerate(originals):
            copies.append(copy := self._copies[index] or _quantised(original))
            self._copies[index] = copy
        graphs.wait(first.device)  # Another thread may read them on another stream.
        return copies

    def _probe_of(self, width: int) -> torch.Tensor:
        return self._probe[0, :width].view(1, -1)

    def _fingerprints(self, originals: list[Matrices]) -> list[torch.Tensor]:
        """The head, which is the largest, goes first, so that a GPU works while Python does."""
        probe = functools.cache(self._probe_of)
        linear: Any = functools.partial(ops.decode_linear, out_dtype=torch.float32)
        with scope.entered(scope.current.get()._replace(traces=())):
            return [
                linear(probe(weights[0].shape[1]), *weights) for weights, _ in reversed(originals)
            ][::-1]


def _quantised(original: Matrices) -> Matrices:
    weights, scales = [], []
    for weight in original.weights:
        weights.append(torch.empty(weight.shape, dtype=torch.int8, device=weight.device))
        rows = max(_CHUNK_ELEMENTS // weight.shape[1], 1)
        for source, target in zip(weight.split(rows), weights[-1].split(rows), strict=True):
            scale = source.abs().amax(1, keepdim=True).float() / 127
            target.copy_((source / scale.clamp(min=torch.finfo(torch.float32).tiny)).round_())
            scales.append(scale[:, 0])
    return Matrices(tuple(weights), torch.cat(scales))
