from collections.abc import Iterator

from opforge import Tensor


def splits(logits: Tensor) -> Iterator[dict[str, int]]:
    for axis in range(logits.ndim - 1):
        yield dict.fromkeys(("logits", "weights", "expert_ids"), axis)
