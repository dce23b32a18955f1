"""Runs the prompt through the model's own forward."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from opforge.models.generation import caches
from opforge.models.generation.request import Request


def prefill(model: Any, request: Request) -> tuple[torch.Tensor, Any]:
    """The float32 logits of each row's last token, and the cache."""
    cache = request.cache if request.cache_is_seen else caches.scratch(model.config)
    inputs = request.inputs | {request.cache_name: cache}
    with _cudnn.paused() if model.device.type == "cuda" else contextlib.nullcontext():
        output = model._prefill(request.ids, request.config, inputs)
    return output.logits[:, -1].to(torch.float32, copy=True), cache


class _CudnnAttention:
    """It spends a tenth of a second or more on planning for each length that it has not seen.

    PyTorch's switch is one for all threads, so the last one to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._switched = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        backends = torch.backends.cuda
        try:
            with self._lock:
                self._inside += 1
                # With the math backend off, the user has chosen among them.
                if backends.cudnn_sdp_enabled() and backends.math_sdp_enabled():
                    self._switched = True
                    backends.enable_cudnn_sdp(False)
            yield
        finally:
            with self._lock:
                self._inside -= 1
                if self._switched and not self._inside:
                    self._switched = False
                    backends.enable_cudnn_sdp(True)


_cudnn = _CudnnAttention()
