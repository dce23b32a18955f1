"""Norms and gates on inputs so small or large that a product could leave float32's range."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import opforge
from opforge import ops

NORMS = {
    "rms_norm": lambda x, weight: ops.rms_norm(x, weight, 0.0),
    "add_rms_norm": lambda x, weight: ops.add_rms_norm(x, torch.zeros_like(x), weight, 0.0)[0],
    "layer_norm": lambda x, weight: ops.layer_norm(x, weight, None, 0.0),
}
GATES = {
    "swiglu": lambda x, weight: ops.swiglu(x, weight.expand_as(x)),
    "geglu": lambda x, weight: ops.geglu(x, weight.expand_as(x)),
    "geglu with erf": lambda x, weight: ops.geglu(x, weight.expand_as(x), "none"),
}
# The size of x, and of the output's gradient.
SIZES = [(1e-20, 1.0), (1e-18, 1e-30), (1e-18, 1e15), (1e16, 1.0), (1e16, 1e30), (1.0, 1e-34)]


def results(name, x, weight, grad):
    inputs = x.requires_grad_(), weight.requires_grad_()
    out = (NORMS | GATES)[name](*inputs)
    return out, *torch.autograd.grad(out, inputs, grad)


def check_range(name, impl, sizes, width, device):
    torch.manual_seed(0)
    x, grad = (torch.randn(3, width, device=device) * size for size in sizes)
    tensors = x, torch.randn(width, device=device), grad
    exact = results(name, *(each.double() for each in tensors))

    with opforge.policy(prefer=impl), opforge.trace() as calls:
        got = results(name, *tensors)

    assert [call.impl.partition(".")[0] for call in calls] == [impl] * 2
    for ours, expected in zip(got, exact, strict=True):
        # The squares of 1e-20 are subnormal, and keep only 16 bits.
        assert_close(ours.double(), expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize("width", [24, 4104])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_native_kernels(name, sizes, width, device):
    check_range(name, "vendor", sizes, width, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NORMS | GATES)
def test_results_are_finite_wherever_the_references_are(name, dtype, device):
    torch.manual_seed(0)
    x, weight, grad = torch.randn(3, 4, 40, device=device)
    for powers in itertools.product([-40, -21, -12, 0, 13, 18, 21, 37], [-20, 0, 20], [-35, 0, 30]):
        tensors = [
            (t * 10.0**p).to(dtype) for t, p in zip((x, weight[0], grad), powers, strict=True)
        ]
        with opforge.policy(prefer="reference"):
            plain = results(name, *tensors)

        for ours, expected in zip(results(name, *tensors), plain, strict=True):
            assert ours.isfinite().all() or not expected.isfinite().all(), powers


@pytest.mark.parametrize("name", NORMS)
def test_an_extreme_row_leaves_its_neighbours_unchanged(name, device):
    torch.manual_seed(0)
    x, weight, grad = torch.randn(3, 6, 512, device=device)
    extreme = grad.clone()
    extreme[0] *= 1e-34

    one, other = (results(name, x.clone(), weight[0].clone(), each)[1] for each in (grad, extreme))

    assert torch.equal(one[1:], other[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_triton_kernels(sizes):
    check_range("rms_norm", "portable", sizes, 24, "cuda")
