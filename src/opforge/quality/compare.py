"""Decides whether each element of a result is as near to the exact one as rounding allows."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from opforge.contract.accuracy import Tolerance
from opforge.quality.cases import CPU, has_float64
from opforge.quality.lists import Named, itemwise, tensors_in
from opforge.quality.memory import copied
from opforge.quality.rounding import Noise, Precision, is_inexact, precision_of, rounded

MOST_RUNS = 32
"""Noisy runs before a result is called wrong. Each can only widen the tolerance, so a result that
is within it needs no more of them, and the verdict does not depend on what was judged before."""


class Answers:
    """What `evaluate`, which runs the reference, says of one call."""

    def __init__(
        self, evaluate: Callable[[list[Any]], Named], args: Sequence[Any], *, extreme: bool = False
    ) -> None:
        """extreme: the values are a variant's. They were not chosen to be well conditioned."""
        self._evaluate = evaluate
        self._args = args
        self._extreme = extreme
        self._inputs = tensors_in(args)
        device = self._inputs[0].device
        self._exact_device = device if has_float64(device) else CPU
        self._spread: Named = {}
        self._runs = 0
        self._trouble = ""
        self._bounds: dict[str, _Bounds] = {}
        self.plain = evaluate([copied(arg) for arg in args])
        """In the call's own dtypes."""

    @cached_property
    def exact(self) -> Named:
        """In float64. A result whose length depends on rounding stays as the plain one is."""
        exact = self._evaluate(self._wide_arguments())
        return {
            name: self._widened(
                exact[name] if is_inexact(plain) and exact[name].shape == plain.shape else plain
            )
            for name, plain in self.plain.items()
        }

    def mismatch(self, name: str, got: torch.Tensor, stated: Tolerance) -> str | None:
        """How a result is wrong, in words that follow its name."""
        if (plain := self.plain.get(name)) is None:
            return "is a tensor, and the reference's is None"
        if got.shape != plain.shape:
            return f"has the shape {list(got.shape)}, and the reference's is {list(plain.shape)}"
        got, plain, exact = self._widened(got), self._widened(plain), self.exact[name]
        differs = got != plain
        if not differs.any():
            return None
        differs &= ~((got == exact) | (got.isnan() & exact.isnan()))
        error = _distance(got, exact)
        extra = stated.atol + stated.rtol * _size(exact)
        while True:
            allowed = self._allowed(name) + extra
            wrong = differs & ~(error <= allowed)
            if not wrong.any():
                return None
            if not (self._takes_noise(name) and self._run_with_noise()):
                break
        first = tuple(wrong.nonzero()[0].tolist())
        bounded = allowed[first] and exact[first].isfinite()
        within = f" within {allowed[first].item():.2g}" if bounded else ""
        found, wanted = _told_apart(got[first].item(), exact[first].item())
        return (
            f"is wrong in {int(wrong.sum())} of {got.numel()} elements; at {list(first)} it is "
            f"{found} and should be {wanted}{within}" + ("" if self._spread else self._trouble)
        )

    def _takes_noise(self, name: str) -> bool:
        """Integers must be equal, but a variant may make near ties that the author never chose."""
        return self._extreme or is_inexact(self.plain[name])

    def _allowed(self, name: str) -> torch.Tensor:
        exact = self.exact[name]
        spread = self._spread.get(name) if self._takes_noise(name) else None
        if spread is None:
            spread = torch.zeros_like(exact, dtype=torch.float64)
        if self._extreme:  # Errors of values that are all alike add up instead of averaging out.
            spread = 2 * spread
        if not is_inexact(exact):
            return 2 * spread
        if name not in self._bounds:
            plain = self.plain[name]
            self._bounds[name] = _Bounds(self._widened(plain), exact, plain.dtype, self._precision)
        bounds = self._bounds[name]
        own = bounds.own(spread)
        return own if self._extreme else own.minimum(bounds.shared(spread))

    @cached_property
    def _precision(self) -> Precision:
        return precision_of(self._inputs, self.plain.values())

    def _run_with_noise(self) -> bool:
        if self._runs == MOST_RUNS:
            return False
        self._runs += 1
        args = self._wide_arguments()
        try:
            with Noise(self._precision, self._runs):
                results = self._evaluate([itemwise(rounded, arg) for arg in args])
        except Exception as error:  # Noise may leave the reference's domain. Other runs may not.
            self._trouble = f" (with rounding noise, the reference raised {error!r})"
            return True
        for name, exact in self.exact.items():
            if results[name].shape == exact.shape:
                moved = _size(_distance(self._widened(results[name]), exact))
                self._spread[name] = moved.maximum(self._spread.get(name, moved))
        return True

    def _wide_arguments(self) -> list[Any]:
        return [itemwise(self._widened, arg) for arg in self._args]

    def _widened(self, value: Any) -> Any:
        """A copy in float64, on a device that has it. An FP8 dtype sets a range, so it stays."""
        if isinstance(value, torch.dtype):
            return torch.float64 if value.is_floating_point and value.itemsize > 1 else value
        if not isinstance(value, torch.Tensor):
            return value
        value = value.detach().to(self._exact_device)
        wide = torch.complex128 if value.is_complex() else torch.float64
        return value.to(wide if is_inexact(value) else value.dtype, copy=True)


class _Bounds:
    """Two bounds on the error of each element, given how far noise has moved it."""

    def __init__(
        self, plain: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype, precision: Precision
    ) -> None:
        self._precision = precision
        info, size, error = torch.finfo(dtype), _size(exact), _size(plain - exact)
        # Partial sums that are subnormal are each rounded. Nothing is added up in 8 bits.
        least = max(info.tiny * info.eps * (8 if info.bits > 8 else 1), precision.negligible)
        least += precision.accumulation * _ninth_decile(size)
        self._own = 2 * error + info.eps / 2 * size + least
        last_place = max(info.eps, precision.accumulation)
        self._shared = 2 * error.max() + last_place * (size + size.square().mean().sqrt()) + least

    def own(self, spread: torch.Tensor) -> torch.Tensor:
        """From the element's own conditioning. It holds small elements to a small error."""
        return self._own + 2 * spread

    def shared(self, spread: torch.Tensor) -> torch.Tensor:
        """From the reference's worst error. It holds large elements in 16 bits to a last place.

        The noise rounds every step to 16 bits, which is more than the reference need do. Only the
        part of the spread that another order of summation explains counts here.
        """
        return self._shared + spread * (2 * self._precision.accumulation / self._precision.step)


def _told_apart(one: complex, other: complex) -> tuple[str, str]:
    """In eight digits, or in all of them where eight are the same."""
    short = f"{one:.8g}", f"{other:.8g}"
    return (str(one), str(other)) if short[0] == short[1] else short


def _distance(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if is_inexact(one):
        return (one - other).abs()
    # Unequal integers are at least 1 apart, even where float64 cannot tell them apart.
    return (one.double() - other.double()).abs().maximum((one != other).double())


def _size(values: torch.Tensor) -> torch.Tensor:
    """Magnitudes, with zero for what is not finite."""
    return (values if is_inexact(values) else values.double()).abs().nan_to_num(0.0, posinf=0.0)


def _ninth_decile(sizes: torch.Tensor) -> float:
    """Of those that are not zero. A mean would follow a few huge elements."""
    sizes = sizes[sizes > 0]
    return float(sizes[:: len(sizes) // 4096 + 1].quantile(0.9)) if len(sizes) else 0.0
