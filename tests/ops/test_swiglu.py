import pytest
import torch
from torch.nn.functional import silu
from torch.testing import assert_close

import opforge
from opforge import ops
from support.docs import blocks


@pytest.mark.parametrize("width", [7, 64, 70000])
def test_halves_of_a_packed_projection(width, device):
    packed = torch.randn(3, 2, 2 * width, device=device, requires_grad=True)
    gate, up = packed.chunk(2, dim=-1)
    with opforge.trace() as calls:
        got, expected = ops.swiglu(gate, up), silu(gate) * up
        assert_close(*(torch.autograd.grad(each.sum(), packed) for each in (got, expected)))
    assert_close(got, expected)
    assert [call.impl for call in calls] == [f"vendor.{device}"] * 2


def test_extreme_gates_match_pytorch(device):
    values = [-torch.inf, -1e30, -200, -88, -0.0, 88, 200, 1e30, torch.inf, torch.nan]
    gate = torch.tensor(values, device=device, requires_grad=True)
    got, expected = ops.swiglu(gate, torch.ones_like(gate)), silu(gate)
    assert_close(got, expected, equal_nan=True)
    gradients = (torch.autograd.grad(each.sum(), gate) for each in (got, expected))
    assert_close(*gradients, equal_nan=True)


def test_inputs_do_not_broadcast():
    with pytest.raises(opforge.Error, match="up must have the shape of gate"):
        ops.swiglu(torch.ones(2, 4), torch.ones(4))


def test_the_manuals_example():
    names = {}
    exec(blocks("docs/operators/swiglu.md", "python")[0], names)
    assert_close(names["out"], silu(names["gate"]) * names["up"])
