"""Decides whether a result is as accurate as the reference is."""

from typing import Any

import torch


def widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        return value.detach().to(
            torch.complex128 if value.is_complex() else torch.float64, copy=True
        )
    return value.clone() if isinstance(value, torch.Tensor) else value


def mismatch(
    name: str, got: torch.Tensor, plain: torch.Tensor, exact: torch.Tensor, input_scale: float = 1.0
) -> str | None:
    """Compare with the reference's results in the same dtype (plain) and in float64 (exact).

    Every element may be off by twice the reference's own worst error, and a little for rounding.
    That includes what is left when inputs of about `input_scale` cancel.
    """
    if got.shape != plain.shape:
        return f"{name} has the shape {list(got.shape)}, and the reference's is {list(plain.shape)}"
    if got.numel() == 0:
        return None
    if got.is_floating_point() or got.is_complex():
        expected = exact if exact.shape == plain.shape else plain
        wrong = _beyond_tolerance(got, plain, expected, input_scale)
    else:
        expected, wrong = plain, got != plain
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{name} is wrong in {int(wrong.sum())} of {got.numel()} elements; at {list(first)} it is "
        f"{got[first].item():.6g} and should be {expected[first].item():.6g}"
    )


def _beyond_tolerance(
    got: torch.Tensor, plain: torch.Tensor, exact: torch.Tensor, input_scale: float
) -> torch.Tensor:
    precision = torch.finfo(got.dtype)
    wide = torch.complex128 if got.is_complex() else torch.float64
    got, plain, exact = got.to(wide), plain.to(wide), exact.to(wide)

    def finite(values: torch.Tensor) -> torch.Tensor:
        return values.abs().nan_to_num(nan=0.0, posinf=0.0)

    # Wide types show the order of a sum, which narrow ones round away.
    last_places = 1 if precision.bits <= 16 else 32
    typical = finite(exact).square().mean().sqrt()
    rounding = last_places * precision.eps * (finite(exact) + typical) + input_scale * min(
        32 * precision.eps, 1e-5
    )
    close = (got - exact).abs() <= 2 * finite(plain - exact).max() + rounding
    return ~(close | (got == exact) | (got == plain) | (got.isnan() & exact.isnan()))
