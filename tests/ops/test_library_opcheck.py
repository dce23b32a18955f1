"""Every operator in the library passes PyTorch's own checks of a custom operator."""

import pytest
import torch

from opforge import ops
from opforge.quality.subject import with_gradients
from support.library import LIBRARY, cases

pytestmark = pytest.mark.slow

UNTRACED = ("test_schema", "test_autograd_registration", "test_faketensor")
TRACED = ("test_aot_dispatch_dynamic",)


@pytest.mark.parametrize("name", LIBRARY.operators)
def test_opcheck(name, device, fallbacks):
    """Tracing is slow, so it is only for the calls that give the fewest and the most tensors."""
    getattr(ops, name)  # Registers it.
    operator = getattr(torch.ops.opforge, name).default
    first, *others = LIBRARY.operators[name].contract.dtypes
    torch.manual_seed(0)

    kinds = smallest_of_each_kind(cases(name, first, device))
    traced = [extreme(kinds, key=tensors_given) for extreme in (min, max)]
    for case in kinds:
        checks = [*UNTRACED, *TRACED * any(case is each for each in traced)]
        if any(torch.is_tensor(a) and a.is_floating_point() and a.itemsize == 1 for a in case.args):
            checks.remove("test_schema")  # It compares by torch.allclose, which has no FP8 kernel.
        arguments = with_gradients(case.args, case.differentiable)
        torch.library.opcheck(operator, arguments, test_utils=checks)
    for dtype in others:
        arguments = cases(name, dtype, device)[0].args
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
    fallbacks.clear()


def tensors_given(case):
    return sum(map(torch.is_tensor, case.args))


def smallest_of_each_kind(ordered):
    """Calls are of one kind if they give the same optional arguments, flags and modes."""
    kinds = {}
    for case in ordered:
        kind = tuple(arg if isinstance(arg, bool | str | None) else ... for arg in case.args)
        kinds.setdefault(kind, case)
    return list(kinds.values())
