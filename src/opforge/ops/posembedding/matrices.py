"""What rope_matrix and its backward share: their checks, and the matrices of their samples."""

import random
from collections.abc import Iterator
from typing import Any

from opforge import Tensor, constant, normal, require, uniform

Matrix = list[list[float]]


def check(x: Tensor, matrix: Tensor, sin: Tensor, cos: Tensor) -> None:
    require(x.ndim == 4, "x must be [B, H, S, D]")
    length, width = x.shape[2:]
    require(matrix.shape == (width, width), "matrix must be [D, D]")
    for name, table in (("sin", sin), ("cos", cos)):
        wanted = (length, width) if table.ndim == 2 else (1, 1, length, width)
        require(table.shape == wanted, f"{name} must be [S, D] or [1, 1, S, D]")


def rotation(*blocks: int, interleaved: bool = False) -> Matrix:
    """The rotary layout with these blocks along its diagonal."""
    matrix = [[0.0] * sum(blocks) for _ in range(sum(blocks))]
    for number, size in enumerate(blocks):
        start = sum(blocks[:number])
        for i in range(size // 2):
            low, high = (2 * i, 2 * i + 1) if interleaved else (i, i + size // 2)
            matrix[start + low][start + high], matrix[start + high][start + low] = 1.0, -1.0
    return matrix


def _shuffle(width: int) -> Matrix:
    chance = random.Random(width)
    targets = chance.sample(range(width), width)
    return [
        [chance.choice((-1.0, 1.0)) * (j == target) for j in range(width)] for target in targets
    ]


def case(name: str, shape: tuple[int, ...], matrix: Any, table_rank: int = 2) -> dict[str, Any]:
    table = uniform(*(1, 1, *shape[2:])[-table_rank:], low=-1.0)
    sample = constant(matrix) if isinstance(matrix, list) else matrix
    return {name: normal(*shape), "matrix": sample, "sin": table, "cos": table}


def sample_cases(name: str) -> Iterator[dict[str, Any]]:
    yield case(name, (2, 5, 67, 128), rotation(128))
    yield case(name, (1, 9, 5, 64), rotation(64, interleaved=True), table_rank=4)
    yield case(name, (1, 2, 9, 128), rotation(44, 44, 40))
    yield case(name, (2, 1, 3, 37), _shuffle(37))
    yield case(name, (1, 3, 4, 6), rotation(6))
    yield case(name, (2, 5, 7, 32), normal(32, 32))
    yield case(name, (1, 2, 5, 19), normal(19, 19))
    nearly = rotation(32)
    nearly[31][31], nearly[0][16] = 0.5, 0.0
    yield case(name, (1, 2, 3, 32), nearly)
    yield case(name, (1, 2, 0, 16), rotation(16))
