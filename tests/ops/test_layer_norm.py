import pytest
import torch
from torch.nn.functional import layer_norm
from torch.testing import assert_close

import opforge
from opforge import ops
from support import ran
from support.docs import blocks


@pytest.mark.parametrize("given", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_it_matches_pytorch_with_and_without_weight_and_bias(given, device):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 600, 72, device=device)
    vectors = {name: torch.randn(72, device=device, requires_grad=True) for name in given}
    inputs = [x.requires_grad_(), *vectors.values()]

    with opforge.trace() as calls:
        got, expected = ops.layer_norm(x, **vectors), layer_norm(x, [72], **vectors)
        gradients = [torch.autograd.grad(each, inputs, grad) for each in (got, expected)]

    assert_close(got, expected)
    assert_close(*gradients, rtol=1e-5, atol=1e-4)
    assert ran(calls) == [f"layer_norm vendor.{device}", f"layer_norm_backward vendor.{device}"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_rounds_once(dtype, device):
    torch.manual_seed(0)
    x = torch.randn(64, 512, device=device).to(dtype)
    exact = layer_norm(x.double(), [512], x[0].double(), x[1].double())

    differing = (ops.layer_norm(x, x[0], x[1]) != exact.to(dtype)).float().mean()

    assert differing < 0.005


@pytest.mark.parametrize("width", [37, 4096, 20000])
@pytest.mark.parametrize(("mean", "first"), [(1e6, 1e6), (0.0, 1e4)])
def test_a_large_mean_or_first_element_costs_no_accuracy(mean, first, width, device):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 3, width, device=device)
    x = x + mean
    x[:, 0] = first
    exact = x.double().requires_grad_()
    expected = layer_norm(exact, [width])

    got = ops.layer_norm(x.requires_grad_())

    assert_close(got, expected.float(), rtol=5e-6, atol=5e-7)
    gradients = torch.autograd.grad(got, x, grad), torch.autograd.grad(expected, exact, grad)
    assert_close(*gradients, check_dtype=False, rtol=5e-6, atol=2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [0.1, 1e30, -3e38])
def test_a_constant_row_gives_the_bias(value, dtype, device):
    x, bias = torch.full((777,), value, dtype=dtype), torch.randn(777, dtype=dtype)

    assert torch.equal(ops.layer_norm(x.to(device), bias=bias.to(device)).cpu(), bias)


def test_a_nan_spoils_its_own_row_only(device):
    x = torch.randn(3, 37, device=device)
    x[1, 5] = torch.nan

    assert ops.layer_norm(x).isnan().sum(1).tolist() == [0, 37, 0]


def test_second_derivatives():
    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3), 3, 3]]
    assert torch.autograd.gradgradcheck(ops.layer_norm, args)


def test_only_the_last_axis_is_normalised():
    with pytest.raises(opforge.Error, match=r"bias must be \[hidden\]"):
        ops.layer_norm(torch.ones(2, 4), bias=torch.ones(2, 4))


def test_the_manuals_example():
    exec(blocks("docs/operators/layer_norm.md", "python")[0], {})
