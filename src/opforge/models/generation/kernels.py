"""Finds out, before a call has changed anything, whether each of its operators has a kernel."""

import functools
from typing import Any

import torch

from opforge import ops
from opforge.errors import Error
from opforge.frameworks.package import which
from opforge.models.generation.outcome import Unserved

OPERATORS = frozenset(
    {"decode_linear", "decode_gated_linear", "rope_cache", "decode_attention", "sample"}
)


def require_kernel(name: str, *args: Any) -> None:
    try:
        choice = which(getattr(ops, name), *args)
    except Error as error:
        raise Unserved(str(error).splitlines()[0]) from None
    if choice.impl is None or choice.impl.startswith("reference"):
        reasons = "; ".join(
            f"{impl}: {' '.join(why.split())}" for impl, why in choice.rejected.items()
        )
        problem = "would run its reference" if choice.impl else "has no implementation"
        raise Unserved(f"{name} {problem} on {args[0].device.type} ({reasons})")


class Rehearsal:
    """Stands for `ops`. It checks and runs only the first call of each kind, so about one layer."""

    def __init__(self) -> None:
        self._results: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, name)

    def _call(self, name: str, *args: Any) -> Any:
        kind = name, *((a.shape, a.dtype) if isinstance(a, torch.Tensor) else a for a in args)
        if kind not in self._results:
            require_kernel(name, *args)
            self._results[kind] = getattr(ops, name)(*args)
        return self._results[kind]
