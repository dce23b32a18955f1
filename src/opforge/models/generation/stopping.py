"""Decides which rows have finished. Lengths and end tokens cost the device nothing."""

import sys
from typing import Any

import torch

from opforge.models.generation.patches import is_stock


class Stopping:
    def __init__(self, criteria: Any, config: Any, ids: torch.Tensor, device: torch.device) -> None:
        self._ends: set[int] = set()
        longest, others = sys.maxsize, []
        for each in criteria:
            if is_stock(each, "EosTokenCriteria"):
                self._ends.update(each.eos_token_id.flatten().tolist())
            elif is_stock(each, "MaxLengthCriteria"):
                longest = min(longest, each.max_length)
                if each.max_length > (each.max_position_embeddings or sys.maxsize):
                    others.append(each)  # It warns when the sequences get that far.
            else:
                others.append(each)
        self.criteria = type(criteria)(others)
        """Those that must run in Python."""
        self.most_tokens = max(longest - ids.shape[1], 1)

        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = int(config._pad_token_tensor) if pads else None
        self._running = set(range(len(ids)))
        self._finished = torch.zeros(len(ids), dtype=torch.bool, device=device)

    def pad(self, tokens: torch.Tensor) -> None:
        if self._pad is not None and len(self._running) < len(tokens):
            tokens.masked_fill_(self._finished, self._pad)

    def all_finished(self, tokens: list[int], stopped: list[int] | None) -> bool:
        """stopped: for each row, what the criteria in Python have said."""
        ended = [r for r in self._running if tokens[r] in self._ends or (stopped and stopped[r])]
        self._running.difference_update(ended)
        for row in ended if self._running else ():
            self._finished[row].fill_(True)
        return not self._running
