import pytest
import torch
from torch.nn.functional import gelu
from torch.testing import assert_close

import opforge
from opforge import ops
from support import ran
from support.docs import blocks

both_forms = pytest.mark.parametrize("approximate", ["tanh", "none"])


@both_forms
@pytest.mark.parametrize("width", [7, 5000])
def test_halves_of_a_packed_projection(approximate, width, device):
    torch.manual_seed(0)
    packed = torch.randn(3, 2, 2 * width, device=device, requires_grad=True)
    gate, up = packed.chunk(2, dim=-1)
    with opforge.trace() as calls:
        got, expected = ops.geglu(gate, up, approximate), gelu(gate, approximate=approximate) * up
        assert_close(*(torch.autograd.grad(each.sum(), packed) for each in (got, expected)))
    assert_close(got, expected)
    assert ran(calls) == [f"geglu vendor.{device}", f"geglu_backward vendor.{device}"]


@both_forms
def test_small_results_keep_their_relative_accuracy(approximate, device):
    tiny = torch.logspace(-35, -1, 35)
    gate = torch.cat([torch.linspace(-9, 9, 3001), tiny, -tiny]).to(device).requires_grad_()
    x = gate.double()
    if approximate == "tanh":
        exact = x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))
    else:
        exact = x * torch.erfc(-x / 2**0.5) / 2

    got = ops.geglu(gate, torch.ones_like(gate), approximate)

    assert_close(got, exact.float(), rtol=2e-5, atol=0)
    slopes = (torch.autograd.grad(each.sum(), gate) for each in (got, exact))
    assert_close(*slopes, rtol=3e-6, atol=3e-7)


@both_forms
def test_huge_gates_are_shut_or_open(approximate, device):
    sizes = torch.tensor([20, 1e6, 1e13, 1e20, 3e38, torch.nan], device=device)
    gate = torch.cat([sizes, -sizes]).requires_grad_()

    got = ops.geglu(gate, torch.ones_like(gate), approximate)

    assert_close(got, gate.relu(), equal_nan=True)
    assert_close(torch.autograd.grad(got.sum(), gate)[0], (gate > 0) + gate * 0, equal_nan=True)


@both_forms
def test_it_rounds_the_activation_as_a_model_does(approximate, device):
    torch.manual_seed(0)
    gate, up = torch.randn(2, 64, 512, device=device).bfloat16()
    activated = gelu(gate.double(), approximate=approximate).bfloat16()

    assert (ops.geglu(gate, up, approximate) != activated * up).float().mean() < 0.002


@both_forms
def test_second_derivatives(approximate):
    args = [torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradgradcheck(lambda *both: ops.geglu(*both, approximate), args)


def test_an_unknown_form_is_refused():
    with pytest.raises(opforge.Error, match='approximate must be "tanh" or "none"'):
        ops.geglu(torch.ones(4), torch.ones(4), "erf")


def test_the_manuals_example():
    names = {}
    exec(blocks("docs/operators/geglu.md", "python")[0], names)
    assert_close(names["out"], gelu(names["gate"], approximate="tanh") * names["up"])
