"""Calls the project's operators: from the path that is given, else as an installed package."""

import importlib
import sys

import pytest
import torch

import opforge

ops = opforge.load(sys.argv[1]) if sys.argv[1:] else importlib.import_module("oldops")


def ran(calls):
    return [(call.op, call.impl) for call in calls]


for stride in (1, 2, 3):  # Taken as it is, taken strided, and copied on request.
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        x = (torch.arange(60) % 7).to(dtype)[::stride].requires_grad_()
        with opforge.trace() as calls:
            out = ops.weigh(x, gain=3.0)
            out.sum().backward()
        assert torch.equal(out, 3 * x * x + 1) and torch.equal(x.grad, 6 * x)
        assert ran(calls) == [("weigh", "vendor.cpu"), ("weigh_backward", "portable.plain")]

x = torch.tensor([1.0, -2.0, 3.0], requires_grad=True)
impl, rejected = opforge.which(ops.weigh, x, 0.0)
assert (impl, rejected["vendor.cpu"]) == ("reference.torch", "has nothing to weigh")
assert torch.ops.oldops.weigh(x)[0].tolist() == [3, 9, 19]

with opforge.policy(per_op={"oldops::weigh": ["reference"]}), opforge.trace() as calls:
    ops.weigh(x).sum().backward()
assert ran(calls) == [("weigh", "reference.torch"), ("weigh_backward", "reference.torch")]

x, clock = x.detach(), torch.zeros(1)
assert ops.pick(x, [2, 1, 0], clock, 4, []).tolist() == [3, 1]
below = ops.pick(x, [1, 0, 2], clock, 5, [1, -3], x[:1], "below", limit=1.5, signed=False)
assert below.tolist() == [3, 0] and clock.item() == 9
with pytest.raises(opforge.Error, match="time runs forward"):
    ops.pick(x, [0], clock, -1, [])
with pytest.raises(opforge.Error, match="x must be a vector"):
    ops.weigh(torch.ones(2, 2))
print("done")
