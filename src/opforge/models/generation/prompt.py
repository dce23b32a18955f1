"""A short prompt is left to the decoder's operators. Others go through the model's own forward."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from opforge import ops
from opforge.models.generation import caches
from opforge.models.generation.architecture import Architecture
from opforge.models.generation.products import layer_weights
from opforge.models.generation.request import Request
from opforge.ops.products_cpu import has_tuned_gemm
from opforge.runtime import scope

_MOST_ROWS = 256
"""Past this, converting a weight to float32 for a matrix library wins (measured on AVX2)."""
_MOST_SCORES = 2**18
"""Rows times the tokens before them. Each row reads the cache by itself."""
_MOST_GPU_PRODUCTS, _MOST_CPU_PRODUCTS = 8 * 10**9, 2 * 10**8
"""Rows times a layer's weights. Past this, a matrix library is worth the model's own Python."""


def short_positions(architecture: Architecture, request: Request) -> torch.Tensor | None:
    """The rotary positions [rows, tokens] of a prompt that the decoder should run, or None."""
    count = request.length - request.cached
    rows, weight = len(request.ids) * count, architecture.embedding
    if weight.device.type != "cpu":
        most = _MOST_GPU_PRODUCTS // layer_weights(architecture)
    elif has_tuned_gemm(weight.dtype):
        most = _MOST_CPU_PRODUCTS // layer_weights(architecture)
    else:
        most = _MOST_ROWS
    if (
        rows > min(most, _MOST_ROWS, _MOST_SCORES // request.length)
        or request.inputs.get("inputs_embeds") is not None
    ):
        return None
    back = torch.arange(-count, 0, device="cpu")
    positions = torch.tensor(request.positions, device="cpu")[:, None] + back
    if (given := request.inputs.get("position_ids")) is None:
        return positions
    if given.shape[1] < count:
        return None
    # Positions that jump may stand for packed sequences, which have a mask of their own.
    given = given[:, -count:].to(positions).expand_as(positions)
    is_padding = request.length + back < torch.tensor(request.starts, device="cpu")[:, None]
    return given if (is_padding | (given == positions) & (given >= 0)).all() else None


def prefill(model: Any, request: Request) -> tuple[torch.Tensor, Any]:
    """The float32 logits of each row's last token, and the cache."""
    cache = request.cache if request.cache_is_seen else caches.scratch(model.config)
    inputs = request.inputs | {request.cache_name: cache}
    with _quickened(model):
        output = model._prefill(request.ids, request.config, inputs)
    return output.logits[:, -1].to(torch.float32, copy=True), cache


def _quickened(model: Any) -> contextlib.AbstractContextManager[Any]:
    if model.device.type == "cuda":
        return _cudnn.paused()
    if model.device.type == "cpu" and not has_tuned_gemm(model.dtype):
        return _WideProducts()
    return contextlib.nullcontext()


class _WideProducts(TorchFunctionMode):
    """PyTorch multiplies 16-bit matrices in a plain loop on a CPU with no instructions for them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not linear or kwargs:
            return func(*args, **(kwargs or {}))
        x, weight, *bias = args
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) > _MOST_ROWS:
            wide = (None if each is None else each.float() for each in args)
            return linear(*wide).to(x.dtype)
        with scope.entered(scope.current.get()._replace(traces=())):
            return ops.decode_linear(rows, weight, None, None, *bias).view(*x.shape[:-1], -1)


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
