"""The norms on inputs so small or large that a careless product would leave float32's range."""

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
# The size of x, and of the output's gradient.
SIZES = [(1e-20, 1.0), (1e-18, 1e-30), (1e-18, 1e15), (1e16, 1.0), (1e16, 1e30), (1.0, 1e-34)]


def results(name, x, weight, grad):
    inputs = x.requires_grad_(), weight.requires_grad_()
    out = NORMS[name](*inputs)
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


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_triton_kernels(sizes):
    check_range("rms_norm", "portable", sizes, 24, "cuda")
