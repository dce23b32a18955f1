import pytest
import torch
from torch.testing import assert_close

import opforge
from opforge import ops
from support.docs import blocks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [(1e-3,), (1e-3, 1.0, False)])
def test_it_is_an_addition_followed_by_rms_norm(options, dtype, device):
    x, residual = torch.randn(2, 600, 200, dtype=dtype, device=device)
    weight = torch.randn(200, dtype=dtype, device=device)
    normed, summed = ops.add_rms_norm(x, residual, weight, *options)
    assert torch.equal(summed, x + residual)
    exact = {"rtol": 0, "atol": 0} if device == "cpu" else {}
    assert_close(normed, ops.rms_norm(x + residual, weight, *options), **exact)


@pytest.mark.parametrize("used", [0, 1])
def test_either_output_alone_gives_separate_gradients(used, device):
    x, residual = (torch.randn(3, 16, device=device, requires_grad=True) for _ in range(2))
    weight = torch.randn(16, device=device)
    plain = torch.nn.functional.rms_norm(x + residual, [16], weight, 1e-6), x + residual
    (expected,) = torch.autograd.grad(plain[used].sum(), x)

    ops.add_rms_norm(x, residual, weight)[used].sum().backward()
    assert_close(x.grad, expected)
    x.grad.zero_()
    assert_close(residual.grad, expected)


def test_second_derivatives():
    shapes = (2, 3), (2, 3), (3,)
    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(ops.add_rms_norm, args)


def test_a_residual_of_another_shape_is_refused():
    with pytest.raises(opforge.Error, match="residual must have the shape of x"):
        ops.add_rms_norm(torch.ones(2, 4), torch.ones(1, 4), torch.ones(4))


def test_the_manuals_example():
    names = {}
    exec(blocks("docs/operators/add_rms_norm.md", "python")[0], names)
    assert_close(names["normed"].square().mean(-1), torch.ones(4))
