from collections.abc import Iterator

from opforge import Tensor


def splits(gate: Tensor) -> Iterator[dict[str, int]]:
    for axis in range(gate.ndim):
        yield dict.fromkeys(("gate", "up", "out"), axis)
