from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Overwritten, Tensor, derived, normal, operator, require


@operator(dtypes=FLOATS, autocast="none")
def multi_matmul(
    outs: Overwritten[list[Tensor]], lefts: list[Tensor], rights: list[Tensor], terms: list[int]
) -> None:
    """Write sums of matrix products: outs[i] is the sum of the next terms[i] of lefts @ rights.

    All are matrices, and any may be a transposed view. What outs held is not read.
    """
    require(len(terms) == len(outs), "terms must have a count for each of outs")
    require(all(count > 0 for count in terms), "each of outs must have at least one term")
    require(len(lefts) == len(rights) == sum(terms), "lefts and rights must be sum(terms) long")
    owners = (i for i, count in enumerate(terms) for _ in range(count))
    for j, (i, left, right) in enumerate(zip(owners, lefts, rights, strict=True)):
        require(outs[i].ndim == left.ndim == right.ndim == 2, "all tensors must be matrices")
        require(
            left.shape[1] == right.shape[0],
            f"rights[{j}] must have a row for each column of lefts[{j}]",
        )
        shape = (left.shape[0], right.shape[1])
        require(
            outs[i].shape == shape, f"outs[{i}] must have the shape of lefts[{j}] @ rights[{j}]"
        )


def _case(*results: tuple[int, int, tuple[int, ...]], transposed: str = "") -> dict[str, Any]:
    """A result is its rows, its columns, and the depth of each term."""

    def matrix(side: str, rows: int, columns: int, std: float = 1.0) -> Any:
        if side in transposed:
            return derived(lambda stored: stored.T, normal(columns, rows, std=std))
        return normal(rows, columns, std=std)

    terms = [(rows, columns, depth) for rows, columns, depths in results for depth in depths]
    return {
        "outs": [normal(rows, columns) for rows, columns, _ in results],
        "lefts": [matrix("lefts", m, k) for m, _, k in terms],
        "rights": [matrix("rights", k, n, max(k, 1) ** -0.5) for _, n, k in terms],
        "terms": [len(depths) for *_, depths in results],
    }


@multi_matmul.samples
def samples() -> Iterator[dict[str, Any]]:
    yield _case((270, 264, (328, 16)), (270, 8, (72,)), transposed="rights")
    yield _case((9, 24, (8, 136, 64)))
    yield _case((136, 40, (37,)), (0, 40, (37,)), (8, 40, (37,)), transposed="lefts")
    yield _case((5, 3, (7, 0)))


@multi_matmul.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    tokens, widths = 256 if device == "cpu" else 8192, (2048, 512, 512)
    yield _case(*((tokens, width, (2048,)) for width in widths), transposed="rights")
    yield _case((tokens, 2048, widths))
