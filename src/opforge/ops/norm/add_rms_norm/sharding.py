from collections.abc import Iterator

from opforge import Tensor


def splits(x: Tensor) -> Iterator[dict[str, int]]:
    for axis in range(x.ndim - 1):
        yield dict.fromkeys(("x", "residual", "out", "summed"), axis)
