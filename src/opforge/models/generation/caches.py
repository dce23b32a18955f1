"""Moves keys and values between transformers' caches and the decoder's buffers."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from opforge.models.generation.outcome import Unserved
from opforge.models.generation.patches import is_own

Buffers = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Keys and values [rows, heads, capacity, head size] for each layer."""


def _classes() -> Any:
    return sys.modules["transformers.cache_utils"]


def require_plain(cache: Any, windows: Sequence[int | None], final_length: int) -> None:
    """The cache must keep, in full precision, every token that attention is going to look at."""
    known = _classes()
    if type(cache) not in (known.DynamicCache, known.StaticCache):
        raise Unserved(f"the cache is a {type(cache).__name__}")
    if cache.offloading:
        raise Unserved("the cache is offloaded")
    if len(cache.layers) not in (0, len(windows)):
        raise Unserved("the cache and the model differ in their number of layers")
    # An empty cache has yet to make its layers.
    for part in (known.DynamicLayer(), cache, *cache.layers):
        if "update" in vars(part) or not is_own(type(part).update):
            raise Unserved(f"{type(part).__name__}.update is not transformers' own")
    sliding = (known.DynamicSlidingWindowLayer, known.StaticSlidingWindowLayer)
    for layer, window in zip(cache.layers, windows, strict=False):
        if type(layer) not in (known.DynamicLayer, known.StaticLayer, *sliding):
            raise Unserved(f"the cache has a {type(layer).__name__}")
        if getattr(layer, "record_past", False):
            raise Unserved("the cache records its past")
        needed = min(window, final_length) if window and layer.is_sliding else final_length
        if 0 <= layer.get_max_length() < needed:
            raise Unserved("the cache is too short for this many tokens")


def scratch(config: Any) -> Any:
    """For a prompt whose cache nobody sees. A static one would make attention read all of it."""
    return _classes().DynamicCache(config=config)


def load(cache: Any, buffers: Buffers, length: int) -> None:
    """A sliding layer has only its last tokens, and a static one has room after them."""
    for layer, pair in zip(cache.layers, buffers, strict=True):
        held = min(length, layer.keys.shape[2])
        for buffer, source in zip(pair, (layer.keys, layer.values), strict=True):
            buffer.narrow(2, length - held, held).copy_(source.narrow(2, 0, held))


def extend(cache: Any, buffers: Buffers, stop: int) -> None:
    if stop > (start := int(cache.get_seq_length())):
        for index, (keys, values) in enumerate(buffers):
            cache.update(keys[:, :, start:stop], values[:, :, start:stop], index)
