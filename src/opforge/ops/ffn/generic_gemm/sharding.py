from collections.abc import Iterator

from opforge import Tensor


def splits(a: Tensor, trans_a: bool, trans_b: bool) -> Iterator[dict[str, int]]:
    for axis in range(a.ndim - 2):
        yield {"a": axis, "addend": axis, "out": axis}
    if a.ndim > 1:
        yield {"a": -1 if trans_a else -2, "addend": -2, "out": -2}
    yield {"b": 0 if trans_b else 1, "bias": 0, "addend": -1, "out": -1}
