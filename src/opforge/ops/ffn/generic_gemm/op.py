import math
from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS, autocast="lower")
def generic_gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    trans_a: bool = False,
    trans_b: bool = False,
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: str | None = None,
) -> Tensor:
    """activation(alpha * op(a) @ op(b) + beta * addend + bias), of the shape [..., M, N].

    op(a) is [..., M, K] and op(b) is [K, N]; op swaps the last two axes where trans_a or trans_b
    says so. bias is [N]. addend has the output's shape, and is not read if beta is 0.
    activation is None, "relu" or "gelu" (the tanh form).
    """
    require(activation in (None, "relu", "gelu"), 'activation must be None, "relu" or "gelu"')
    require(a.ndim > trans_a, "a must be [..., K, M] with trans_a, and [..., K] without")
    require(b.ndim == 2, "b must be [N, K] with trans_b, and [K, N] without")
    *rows, depth = (*a.shape[:-2], a.shape[-1], a.shape[-2]) if trans_a else a.shape
    b_depth, columns = b.shape[::-1] if trans_b else b.shape
    require(depth == b_depth, "op(a) [..., M, K] and op(b) [K, N] must agree on K")
    out = a.like((*rows, columns))
    if bias is not None:
        require(bias.shape == (columns,), "bias must be [N]")
    if addend is not None:
        require(addend.shape == out.shape, "addend must be [..., M, N], as the output is")
    return out


@generic_gemm.backward("a", "b", "bias", "addend")
def gradients(
    ops: Any,
    needs: frozenset[str],
    grad: Any,
    a: Any,
    b: Any,
    bias: Any,
    addend: Any,
    trans_a: bool,
    trans_b: bool,
    alpha: float,
    beta: float,
    activation: str | None,
) -> Any:
    gemm = ops.generic_gemm
    if activation is not None:
        # The fused forward pass never writes what the activation was given, so compute it again.
        before = gemm(a, b, bias, addend, trans_a, trans_b, alpha, beta)
        grad = ops.generic_gemm_activation_backward(grad, before, activation)
    left = a.swapaxes(-1, -2) if trans_a else a
    rows = math.prod(grad.shape[:-1])
    flat = grad.reshape((rows, grad.shape[-1]))

    grad_a = grad_b = None
    if "a" in needs:
        grad_a = gemm(flat, b, trans_b=not trans_b, alpha=alpha).reshape(left.shape)
        grad_a = grad_a.swapaxes(-1, -2) if trans_a else grad_a
    if "b" in needs:
        left = left.reshape((rows, left.shape[-1]))
        grad_b = gemm(*((flat, left) if trans_b else (left, flat)), trans_a=True, alpha=alpha)
    grad_bias = flat.sum(0) if "bias" in needs else None
    grad_addend = (grad if beta == 1 else grad * beta) if "addend" in needs else None
    return grad_a, grad_b, grad_bias, grad_addend


def _case(rows: tuple[int, ...], depth: int, columns: int, *parts: str, **options: Any) -> Any:
    """A call whose product is about 1 in size. `parts` names the flags and optional tensors."""
    a = (*rows[:-1], depth, rows[-1]) if "trans_a" in parts else (*rows, depth)
    b = (columns, depth) if "trans_b" in parts else (depth, columns)
    present = {"bias": normal(columns), "addend": normal(*rows, columns)}
    return {
        "a": normal(*a),
        "b": normal(*b, std=max(depth, 1) ** -0.5),
        **{part: present.get(part, True) for part in parts},
        **options,
        "_label": " ".join([f"N={columns}", *parts, options.get("activation", "")]),
    }


@generic_gemm.samples
def samples() -> Iterator[dict[str, Any]]:
    """Every epilogue, and each pair of transposes with and without a batch."""
    scaled = {"alpha": 0.5, "beta": -1.5}
    yield _case((24,), 64, 32, "trans_b", "bias", activation="gelu")
    yield _case((2, 8), 32, 16, "trans_a", "bias", "addend", activation="gelu", **scaled)
    yield _case((2, 3), 16, 24, "addend", activation="gelu")
    yield _case((5,), 7, 3, "trans_a", "trans_b", activation="gelu", **scaled)
    yield _case((), 40, 16, "trans_b", "bias", activation="relu", **scaled)
    yield _case((9,), 33, 5, "trans_a", "bias", "addend", activation="relu", **scaled)
    yield _case((2, 8), 8, 8, "trans_a", "trans_b", "addend", activation="relu")
    yield _case((7,), 1, 9, activation="relu")
    yield _case((2, 2, 3), 24, 8, "trans_b", "bias")
    yield _case((16,), 16, 16, "bias", "addend", **scaled)
    yield _case((3,), 8, 1, "addend", beta=0.0)
    yield _case((3,), 0, 8, "bias", "addend", activation="gelu", **scaled)
    yield _case((0,), 8, 8)


@generic_gemm.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    most, depth, columns = (256, 512, 1792) if device == "cpu" else (8192, 4096, 14336)
    for rows in (most, 16, 1):
        yield _case((rows,), depth, columns, "trans_b", "bias", activation="gelu")
