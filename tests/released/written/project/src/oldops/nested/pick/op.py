from typing import Annotated

import opforge
from opforge import LaunchOnly, Overwritten, Tensor, at_most, float32, int32, integers, normal


@opforge.operator(dtypes=[float32], bounded=["out"])
def pick(
    x: Tensor,
    index: Annotated[Tensor, int32],
    clock: Overwritten[Tensor],
    step: LaunchOnly[int],
    shifts: list[int],
    bias: Tensor | None = None,
    side: str = "above",
    *,
    limit: float | None = None,
    signed: bool = True,
) -> Tensor:
    """Those of x[index] + sum(shifts) + bias that lie on one side of limit. clock gains step."""
    opforge.require(clock.numel == 1, "clock must hold one number")
    return x.like([at_most(index.shape[0])])


@pick.samples
def samples():
    yield {
        "x": normal(9),
        "index": integers(6, high=9),
        "clock": normal(1),
        "step": 2,
        "shifts": [1, -1],
    }
