"""Dispatch modes that intercept each ATen operator that a reference runs."""

import re
from typing import Any

from opforge.frameworks.torch import compat
from opforge.quality.cases import is_arithmetic

_IGNORES_MASKED = re.compile(
    "softmax|sumexp|scaled_dot_product|max_pool|^(a|arg|cum)?max$|^(topk|sort)$"
)


_DispatchMode = compat.dispatch_mode_class()


class Steps(_DispatchMode):  # type: ignore[valid-type,misc]
    """Inside its block, every ATen operator goes through the subclass, in a backward pass too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and importing Dynamo takes seconds.


class MaskFinder(Steps):
    """Notices whether -inf serves as a mask, by reaching a softmax, a maximum or a sort.

    Elsewhere it is only an infinity, of which x * (x > 0) may honestly make NaN.
    """

    found = False

    def __torch_dispatch__(self, step: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _IGNORES_MASKED.search(step.overloadpacket.__name__):
            given = (*args, *kwargs.values())
            self.found |= any(is_arithmetic(arg) and arg.isneginf().any() for arg in given)
        return step(*args, **kwargs)
