"""Chooses each next token: with `ops.sample`, after those processors that it does not cover."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opforge import ops
from opforge.models.generation import graphs
from opforge.models.generation.patches import is_stock

_STAGES = {
    "RepetitionPenaltyLogitsProcessor": 0,
    "MinLengthLogitsProcessor": 1,
    "MinNewTokensLengthLogitsProcessor": 2,
    "TemperatureLogitsWarper": 3,
    "TopKLogitsWarper": 4,
    "TopPLogitsWarper": 5,
    "MinPLogitsWarper": 6,
}
"""What `ops.sample` does, in its order."""
_SETTINGS = ("temperature", "top_k", "top_p", "min_p")


class Chooser:
    def __init__(
        self, processors: Any, config: Any, ids: torch.Tensor, vocabulary: int, device: torch.device
    ) -> None:
        wants_scores = config.return_dict_in_generate and config.output_scores
        count = len(processors) if wants_scores else _count_uncovered(processors, ids.shape[1])
        self.processors = (
            processors if count == len(processors) else type(processors)(processors[:count])
        )
        """Those that must run in Python."""
        self._device, self._length = device, ids.shape[1]
        self._uniform = (
            torch.empty(len(ids), dtype=torch.float32, device=device) if config.do_sample else None
        )
        self._settings: dict[str, Any] = {}
        self._seen: torch.Tensor | None = None
        minimums: list[tuple[int, list[int]]] = []
        for each in processors[count:]:
            if hasattr(each, "penalty"):
                self._settings["repetition_penalty"] = each.penalty
                self._seen = _seen(ids, each.prompt_ignore_length, vocabulary).to(device)
            elif hasattr(each, "eos_token_id"):
                ends = [end for end in each.eos_token_id.flatten().tolist() if end < vocabulary]
                minimums.append((_minimum_length(each), ends))
            else:
                self._settings |= {
                    name: vars(each)[name] for name in _SETTINGS if name in vars(each)
                }
        self._bans = [
            (until, self._tensor([end for last, ends in minimums if last >= until for end in ends]))
            for until in sorted({until for until, _ in minimums})
        ]
        """The tokens that are banned while the sequences are shorter than each length."""

    def choose(self, scores: torch.Tensor) -> torch.Tensor:
        if self._uniform is not None:
            graphs.draw(self._uniform)
        banned = next((ends for until, ends in self._bans if self._length < until), None)
        scores = scores.to(self._device, torch.float32)
        tokens: torch.Tensor = ops.sample(
            scores, self._uniform, self._seen, banned, **self._settings
        )
        return tokens

    def accept(self, tokens: torch.Tensor) -> None:
        """These have joined the sequences."""
        self._length += 1
        if self._seen is not None:
            self._seen.scatter_(1, tokens[:, None], True)

    def _tensor(self, ids: list[int]) -> torch.Tensor:
        return torch.tensor(ids, dtype=torch.int64, device=self._device)


def _count_uncovered(processors: Sequence[Any], prompt_length: int) -> int:
    """How many come before the last run of processors that `ops.sample` computes."""
    count, following = len(processors), len(_STAGES)
    while count and is_stock(processors, "LogitsProcessorList"):
        each = processors[count - 1]
        stage = _STAGES.get(name := type(each).__name__, following)
        if stage >= following or not is_stock(each, name) or not _is_usual(each, prompt_length):
            break
        count, following = count - 1, stage
    return count


def _is_usual(processor: Any, prompt_length: int) -> bool:
    ignored = getattr(processor, "prompt_ignore_length", None)
    return (
        getattr(processor, "filter_value", -math.inf) == -math.inf
        and getattr(processor, "min_tokens_to_keep", 1) == 1
        and (ignored is None or int(torch.as_tensor(ignored).max()) <= prompt_length)
    )


def _minimum_length(processor: Any) -> int:
    if hasattr(processor, "min_length"):
        return int(processor.min_length)
    return int(processor.prompt_length_to_skip + processor.min_new_tokens)


def _seen(ids: torch.Tensor, ignored: torch.Tensor | int | None, vocabulary: int) -> torch.Tensor:
    """[rows, vocabulary]: the tokens of each prompt, apart from its first `ignored`."""
    ids = ids.long().clamp(max=vocabulary)
    if ignored is not None:
        first = torch.as_tensor(ignored, device=ids.device).reshape(-1, 1)
        ids = ids.masked_fill(torch.arange(ids.shape[1], device=ids.device) < first, vocabulary)
    seen = torch.zeros(len(ids), vocabulary + 1, dtype=torch.bool, device=ids.device)
    return seen.scatter_(1, ids, True)[:, :vocabulary].contiguous()
