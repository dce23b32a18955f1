import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import opforge
from opforge import ops
from support import ran


def builtin(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


@pytest.fixture
def inputs(device):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 8), (8,))]


def test_the_backward_pass_runs_our_kernel(inputs, device):
    with opforge.trace() as calls:
        got = torch.autograd.grad(ops.rms_norm(*inputs).sum(), inputs)

    torch.testing.assert_close(got, torch.autograd.grad(builtin(*inputs).sum(), inputs))
    assert ran(calls) == [f"rms_norm vendor.{device}", f"rms_norm_backward vendor.{device}"]


def test_first_and_second_derivatives_agree_with_finite_differences():
    def make(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    for function, args in (
        (ops.rms_norm, (make(3, 4), make(4))),
        (ops.rope_matrix, (make(1, 2, 2, 2), make(2, 2), make(2, 2), make(1, 1, 2, 2))),
    ):
        assert torch.autograd.gradcheck(
            function, args, check_forward_ad=True, check_batched_grad=True
        )
        assert torch.autograd.gradgradcheck(function, args)


def test_without_a_rule_the_reference_is_differentiated(probe):
    x = torch.arange(5.0, requires_grad=True)

    with opforge.trace() as calls:
        probe.window_sum(x, 2).sum().backward()

    assert x.grad.tolist() == [1, 2, 2, 2, 1]
    assert ran(calls) == ["window_sum vendor.cpu", "window_sum reference.torch"]
    assert torch.func.grad(lambda t: probe.positives(t).sum())(x).tolist() == [0, 1, 1, 1, 1]


def test_with_neither_rule_nor_reference_a_derivative_raises(probe):
    x = torch.ones(2, requires_grad=True)

    with pytest.raises(opforge.Error, match="no backward rule for x"):
        probe.checked_sqrt(x).sum().backward()
    with forward_ad.dual_level(), pytest.raises(opforge.Error, match="no forward-mode"):
        probe.checked_sqrt(forward_ad.make_dual(x.detach(), x.detach()))


def test_only_what_the_needed_rules_use_is_kept():
    x = torch.randn(1, 1, 2, 4, requires_grad=True) * 2
    table, gone = torch.randn(2, 4), weakref.ref(x)

    result = ops.rope_matrix(x, torch.eye(4), table, table)
    del x

    assert gone() is None and result.grad_fn is not None


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(inputs, reentrant):
    checkpoint(ops.rms_norm, *inputs, use_reentrant=reentrant).square().sum().backward()

    expected = torch.autograd.grad(builtin(*inputs).square().sum(), inputs)
    torch.testing.assert_close([each.grad for each in inputs], expected)


TRANSFORMS = {
    "vmap": lambda f, x, w: torch.vmap(f, (1, None))(x.expand(2, 3, 8), w),
    "vmap of both": lambda f, x, w: torch.vmap(f)(x, x * w),
    "vmap of nothing": lambda f, x, w: torch.vmap(f, (0, None))(x[:0], w),
    "grad": lambda f, x, w: torch.func.grad(lambda *a: f(*a).square().sum(), (0, 1))(x, w),
    "per-sample grad": lambda f, x, w: torch.vmap(
        torch.func.grad(lambda w, x: f(x, w).square().sum()), (None, 0)
    )(w, x),
    "vjp": lambda f, x, w: torch.func.vjp(f, x, w)[1](x),
    "jvp": lambda f, x, w: torch.func.jvp(f, (x, w), (x.flip(0), w.flip(0))),
    "jacrev": lambda f, x, w: torch.func.jacrev(f)(x, w),
    "hessian": lambda f, x, w: torch.func.hessian(lambda t: f(t, w).pow(3).sum())(x[0]),
    "grad of grad": lambda f, x, w: torch.func.grad(
        lambda u: torch.func.grad(lambda t: f(t, w).pow(3).sum())(u).square().sum()
    )(x[0]),
    "autograd through vmap": lambda f, x, w: torch.autograd.grad(
        torch.vmap(f, (0, None))(x, w).square().sum(), w
    ),
    "functionalize": lambda f, x, w: torch.func.functionalize(f)(x.detach(), w.detach()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(inputs, name):
    def formula(x, weight):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight

    got, expected = (TRANSFORMS[name](function, *inputs) for function in (ops.rms_norm, formula))

    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)


def test_autocast_promotes_mixed_tensors_and_keeps_gradient_dtypes(inputs, device):
    x, weight = inputs[0].detach().bfloat16().requires_grad_(), inputs[1]
    with pytest.raises(opforge.Error, match="weight must have the dtype of x"):
        ops.rms_norm(x, weight)

    with torch.autocast(device, torch.bfloat16):
        result = ops.rms_norm(x, weight)
        assert opforge.which(ops.rms_norm, x, weight).impl == f"vendor.{device}"
    result.sum().backward()

    torch.testing.assert_close(result, builtin(x.float(), weight))
    assert (x.grad.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_autocast_can_lower(probe):
    with torch.autocast("cpu", torch.bfloat16):
        assert probe.softmax(torch.ones(3)).dtype == torch.bfloat16
        assert probe.softmax(torch.ones(3).double()).dtype == torch.float64
