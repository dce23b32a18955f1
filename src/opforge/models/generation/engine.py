"""What one model keeps between calls, and the decision to serve a call or leave it."""

import functools
import threading
from collections.abc import Callable, Collection
from typing import Any

import torch

from opforge.models.generation import caches, int8, loop
from opforge.models.generation.architecture import Architecture
from opforge.models.generation.choice import Chooser
from opforge.models.generation.decoder import Decoder
from opforge.models.generation.kernels import OPERATORS
from opforge.models.generation.outcome import Unserved
from opforge.models.generation.patches import longest_sequence
from opforge.models.generation.products import layer_weights, own_matrices
from opforge.models.generation.recognition import Recogniser
from opforge.models.generation.request import Request, read
from opforge.models.generation.stopping import Stopping
from opforge.models.generation.workspace import Pool

_FEW_ROWS = 16
_MOST_PRODUCTS = 2 * 10**9
"""Rows times the weights of a layer. Past both limits, a matrix library should do the products."""


class Engine:
    def __init__(self, skip: Collection[str], weights: str | None) -> None:
        self.skip, self.weights = frozenset(skip), weights
        self._lock = threading.RLock()
        self._recogniser, self._pool = Recogniser(), Pool()
        self._copies = int8.Int8Copies() if weights else None

    def __reduce__(self) -> Any:
        return Engine, (self.skip, self.weights)

    def extra_bytes(self, model: Any) -> int:
        if self._copies is None:
            return 0
        with self._lock:
            architecture = self._recogniser.describe(model)
        if isinstance(architecture, str):
            return self._copies.held_bytes
        return int8.size_bytes(own_matrices(architecture))

    def prepare(
        self,
        model: Any,
        given: Collection[Any],
        ids: torch.Tensor,
        /,
        *,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        tokenizer: Any = None,
        **inputs: Any,
    ) -> Callable[[], Any]:
        """Takes what `_sample` takes. Gives a function that runs the call, or raises Unserved."""
        if synced_gpus:
            raise Unserved("synced_gpus is set")
        architecture = self._describe(model)
        request = read(ids, generation_config, inputs, given)
        device = architecture.embedding.device
        stopping = Stopping(stopping_criteria, generation_config, ids, device)
        final_length = request.length + stopping.most_tokens - 1
        _require_within_limits(model, architecture, request, final_length)

        matrices = originals = own_matrices(architecture)
        if self._copies:
            with self._lock:
                matrices = self._copies.of(originals)
        decoder = Decoder(architecture, originals, matrices, self._pool, request, final_length)
        vocabulary = len(architecture.head.weight)
        chooser = Chooser(logits_processor, generation_config, ids, vocabulary, device)
        return functools.partial(
            loop.generate, model, request, decoder, chooser, stopping, streamer
        )

    def _describe(self, model: Any) -> Architecture:
        for name in sorted(self.skip & OPERATORS):
            raise Unserved(f"skip names {name}")
        with self._lock:
            architecture = self._recogniser.describe(model)
        if isinstance(architecture, str):
            raise Unserved(architecture)
        layers = architecture.layers
        if "rms_norm" in self.skip and any(
            each.after_attention or each.after_mlp for each in layers
        ):
            raise Unserved("skip names rms_norm")
        return architecture


def _require_within_limits(
    model: Any, architecture: Architecture, request: Request, final_length: int
) -> None:
    windows = [layer.attention.window for layer in architecture.layers]
    caches.require_plain(request.cache, windows, final_length)
    limit = min(architecture.max_positions or final_length, longest_sequence(model))
    if final_length > limit:
        raise Unserved(f"the model changes its rotary tables past {limit} positions")
    rows = len(request.ids)
    if rows > max(_FEW_ROWS, _MOST_PRODUCTS // layer_weights(architecture)):
        raise Unserved(f"a batch of {rows} is too large for the few-row products")
