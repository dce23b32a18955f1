"""Reads what transformers has prepared for its loop, and refuses what the decoder cannot serve."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from opforge.models.generation.outcome import Unserved

_CACHE_NAMES = ("cache", "past_key_values")
_KNOWN = {"attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"}


@dataclass(frozen=True)
class Request:
    ids: torch.Tensor
    config: Any
    inputs: dict[str, Any]
    """For the model's forward."""
    cache_name: str
    """Which of the inputs is the cache. It differs between releases of transformers."""
    cache_is_seen: bool
    """Whether the caller passed the cache in, or gets it back."""
    cached: int
    """How many tokens the cache holds before the prompt."""
    length: int
    """How many tokens the cache holds after the prompt, padding included."""
    starts: list[int]
    """For each row, where its padding ends."""
    positions: list[int]
    """For each row, the rotary position of its first new token."""

    @property
    def cache(self) -> Any:
        return self.inputs[self.cache_name]


def read(ids: torch.Tensor, config: Any, inputs: dict[str, Any], given: Collection[Any]) -> Request:
    """given: the values of the keyword arguments that the user passed to generate."""
    for name, value in inputs.items():
        if value is not None and name not in _KNOWN and name not in _CACHE_NAMES:
            raise Unserved(f"the call passes {name}")
    if config.is_assistant:
        raise Unserved("the model is drafting for another")
    cache_name = next((name for name in _CACHE_NAMES if inputs.get(name) is not None), None)
    if cache_name is None or not inputs.get("use_cache"):
        raise Unserved("use_cache is off")
    if ids.ndim != 2 or not len(ids):
        raise Unserved("the prompt is not a batch of sequences")
    cache, rows = inputs[cache_name], len(ids)
    cached = int(cache.get_seq_length())
    length = _length(ids, config, inputs, cached)
    return Request(
        ids,
        config,
        inputs,
        cache_name,
        bool(config.return_dict_in_generate) or any(value is cache for value in given),
        cached,
        length,
        _starts(inputs.get("attention_mask"), rows),
        _positions(inputs.get("position_ids"), rows, length),
    )


def _length(ids: torch.Tensor, config: Any, inputs: dict[str, Any], cached: int) -> int:
    """The prompt either repeats the cached tokens or follows them. The mask covers both."""
    embeddings, mask = inputs.get("inputs_embeds"), inputs.get("attention_mask")
    passed = (ids if embeddings is None else embeddings).shape[1]
    # Newer releases drop a mask of all ones, and note its length.
    length: int = getattr(config, "_mask_length", -1) if mask is None else mask.shape[-1]
    if cached >= length or not (
        length == passed or (embeddings is None and length == cached + passed)
    ):
        raise Unserved("the lengths of the prompt, the mask and the cache do not agree")
    if cached and config.prefill_chunk_size:
        raise Unserved("prefill_chunk_size is set for a cache that is not empty")
    return length


def _starts(mask: torch.Tensor | None, rows: int) -> list[int]:
    if mask is None:
        return [0] * rows
    if mask.ndim != 2 or len(mask) != rows:
        raise Unserved("the attention mask is not [batch, length]")
    visible = mask.cpu() != 0
    if not visible[:, -1].all() or (visible[:, :-1] > visible[:, 1:]).any():
        raise Unserved("the attention mask hides more than padding on the left")
    return (~visible).sum(1).tolist()


def _positions(positions: torch.Tensor | None, rows: int, length: int) -> list[int]:
    if positions is None:
        return [length] * rows
    if positions.ndim == 2 and len(positions) in (1, rows) and not positions.is_floating_point():
        last = positions[:, -1].expand(rows).tolist()
        if all(0 <= each < length for each in last):
            return [each + 1 for each in last]
    raise Unserved("position_ids do not lie within the prompt")
