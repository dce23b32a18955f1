from collections.abc import Iterator

from opforge import Tensor


def splits(cos: Tensor, unsqueeze_dim: int) -> Iterator[dict[str, int]]:
    rotated = ("q", "k", "q_out", "k_out")
    heads, sequence = (1, 2) if unsqueeze_dim == 1 else (2, 1)
    tables_per_item = cos.ndim == 3 and cos.shape[0] != 1
    yield dict.fromkeys((*rotated, "cos", "sin") if tables_per_item else rotated, 0)
    yield dict.fromkeys(rotated, heads)
    yield dict.fromkeys(rotated, sequence) | {"cos": -2, "sin": -2}
