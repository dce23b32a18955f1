from collections.abc import Iterator

from opforge import Tensor


def splits(k: Tensor, parts: int) -> Iterator[dict[str, int]]:
    tensors = ("q", "k", "v", "out", "logsumexp")
    yield dict.fromkeys(tensors, 0)
    if k.shape[1] % parts == 0:  # So that each head of q stays with its head of k.
        yield dict.fromkeys(tensors, 1)
