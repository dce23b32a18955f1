import os
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy, linear
from torch.testing import assert_close

import opforge
from opforge import ops
from support import run
from support.docs import blocks


def arguments(tokens, width, classes, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, width), torch.randn(classes, width) / width**0.5
    target = torch.randint(classes, (tokens,))
    target[::5] = -100
    leaves = (each.to(device, dtype).requires_grad_() for each in (hidden, weight))
    return *leaves, target.to(device)


def plain(hidden, weight, target, bias=None, scale=1, soft_cap=None, z_loss=0, **options):
    logits = linear(hidden, weight, bias).float() * scale
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    loss = cross_entropy(logits, target, **options)
    return loss + z_loss * logits[target != -100].logsumexp(1).square().mean() if z_loss else loss


def with_gradients(function, *args, **options):
    loss = function(*args, **options)
    upstream = torch.linspace(1, 3, loss.numel(), device=loss.device).view(loss.shape)
    leaves = [each for each in (*args, options.get("bias")) if getattr(each, "requires_grad", 0)]
    return loss, *torch.autograd.grad(loss, leaves, upstream)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_it_matches_cross_entropy_across_chunks(reduction, device):
    args = arguments(37, 16, 20001, device)
    got = with_gradients(ops.linear_cross_entropy, *args, reduction=reduction)
    assert_close(got, with_gradients(plain, *args, reduction=reduction), rtol=1e-4, atol=1e-5)


TERMS = {"scale": 1.7, "soft_cap": 2.5, "label_smoothing": 0.1, "z_loss": 0.01}


@pytest.mark.parametrize(
    "names", [*([name] for name in ["bias", *TERMS]), ["bias", *TERMS]], ids=str
)
def test_each_term_matches_pytorch_across_chunks(names, device):
    args = arguments(11, 16, 8300, device)
    terms = TERMS | {"bias": torch.randn(8300, device=device, requires_grad=True)}
    options = {name: terms[name] for name in names}

    with opforge.trace() as calls:
        got = with_gradients(ops.linear_cross_entropy, *args, **options)

    assert_close(got, with_gradients(plain, *args, **options), rtol=1e-4, atol=1e-7)
    in_triton = device != "cpu" or "TRITON_INTERPRET" in os.environ
    assert [call.impl for call in calls] == [
        "portable.triton" if in_triton else "portable.torch"
    ] * 2


@pytest.mark.parametrize("trained", ["hidden", "weight", "bias"])
def test_one_gradient_alone(trained, device):
    # In bfloat16, where the last chunk's logits are computed twice.
    hidden, weight, target = arguments(16, 8, 8200, device, torch.bfloat16)
    tensors = {"hidden": hidden, "weight": weight, "bias": torch.randn_like(weight[:, 0])}
    hidden, weight, bias = (t.detach().requires_grad_(n == trained) for n, t in tensors.items())

    _, got = with_gradients(ops.linear_cross_entropy, hidden, weight, target, bias=bias, **TERMS)

    _, right = with_gradients(
        plain, hidden.float(), weight.float(), target, bias=bias.float(), **TERMS
    )
    assert (got - right).norm() < 0.02 * right.norm()


@pytest.mark.parametrize("allowed", [[0], [15000], [29999], [9000, 9001, 29000]], ids=str)
def test_whole_chunks_of_classes_may_be_masked(allowed, device):
    hidden, weight, target = arguments(3, 4, 30000, device)
    target[1:] = allowed[0]
    bias = torch.full((30000,), -torch.inf, device=device)
    bias[allowed] = 1
    options = {"bias": bias.requires_grad_(), "z_loss": 0.1}

    got = with_gradients(ops.linear_cross_entropy, hidden, weight, target, **options)

    assert_close(got, with_gradients(plain, hidden, weight, target, **options))
    assert all(each.isfinite().all() for each in got)


def test_the_only_class_that_a_weight_leaves_costs_nothing(device):
    weight = torch.full((30000, 1), -torch.inf, device=device)
    weight[20000] = 10
    hidden, target = torch.ones(2, 1, device=device), torch.tensor([20000, 5], device=device)

    losses = ops.linear_cross_entropy(hidden, weight, target, reduction="none")

    assert losses.tolist() == [0, torch.inf]


def test_a_wide_soft_cap_changes_nothing(device):
    args = arguments(9, 16, 300, device)
    got = with_gradients(ops.linear_cross_entropy, *args, soft_cap=1e6)
    assert_close(got, with_gradients(plain, *args))


@pytest.mark.slow
def test_the_triton_kernels_in_the_interpreter():
    chosen = "(each_term or masked or only_class or wide_soft_cap) and cpu"
    run(sys.executable, "-m", "pytest", __file__, "-k", chosen, env={"TRITON_INTERPRET": 1})


@pytest.mark.parametrize(("tokens", "width"), [(16, 8), (9, 13), (3000, 8)])
def test_bfloat16_gradients_lose_nothing_to_chunks(tokens, width, device):
    # The float32 sum borrows rows of the weight's gradient, in the last two chunks, or is too big.
    hidden, weight, target = args = arguments(tokens, width, 8200, device, torch.bfloat16)
    exact = with_gradients(plain, hidden.float(), weight.float(), target)
    got, usual = with_gradients(ops.linear_cross_entropy, *args), with_gradients(plain, *args)
    for ours, theirs, right in zip(got, usual, exact, strict=True):
        assert (ours - right).norm() <= 1.2 * (theirs - right).norm() + 1e-5


@pytest.mark.parametrize("terms", [{}, TERMS], ids=["plain", "every term"])
def test_full_logits_never_exist(terms):
    args = arguments(64, 4, 100_000)
    options = terms and terms | {"bias": torch.randn(100_000, requires_grad=True)}
    with torch.profiler.profile(profile_memory=True) as profile:
        with_gradients(ops.linear_cross_entropy, *args, **options)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < 64 * 100_000 * 4 / 10


def test_with_every_target_ignored_the_gradients_are_zero(device):
    hidden, weight, target = arguments(4, 8, 9, device)
    loss, *gradients = with_gradients(ops.linear_cross_entropy, hidden, weight, target.fill_(-100))
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("wrong", [-1, 9, 2**40])
def test_a_target_out_of_range_is_never_silent(wrong, device):
    hidden, weight, target = arguments(4, 8, 9, device)
    target[2] = wrong
    if device == "cpu":
        with pytest.raises(opforge.Error, match=f"(?s)out of range.*0 to 8.*found: {wrong}"):
            ops.linear_cross_entropy(hidden, weight, target)
    else:
        losses = ops.linear_cross_entropy(hidden, weight, target, reduction="none")
        assert losses.isnan().tolist() == [False, False, True, False]


def test_autocast_lowers_the_products_and_keeps_the_loss_in_float32(device):
    args = arguments(8, 16, 50, device)
    with torch.autocast(device, torch.bfloat16):
        got, expected = (with_gradients(each, *args) for each in (ops.linear_cross_entropy, plain))
    assert_close(got, expected, rtol=1e-2, atol=1e-3)


def test_second_derivatives():
    hidden, weight, target = arguments(3, 2, 4, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(ops.linear_cross_entropy, (hidden, weight, target))

    def with_terms(hidden, weight, bias):
        return ops.linear_cross_entropy(hidden, weight, target, bias=bias, **TERMS)

    bias = torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(with_terms, (hidden, weight, bias))


def test_every_term_compiles_whole_for_any_number_of_tokens(device):
    compiled = torch.compile(
        ops.linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True
    )
    options = TERMS | {"bias": torch.randn(50, device=device, requires_grad=True)}
    for tokens, stance in ((5, "default"), (12, "fail_on_recompile")):
        args = arguments(tokens, 8, 50, device)
        with torch.compiler.set_stance(stance):
            got = with_gradients(compiled, *args, **options)
        assert_close(got, with_gradients(plain, *args, **options))


@pytest.mark.gpu
def test_a_step_can_be_captured_in_a_graph():
    args = arguments(64, 32, 9000, "cuda", torch.bfloat16)
    with torch.cuda.stream(torch.cuda.Stream()):
        with_gradients(ops.linear_cross_entropy, *args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = with_gradients(ops.linear_cross_entropy, *args)
    args[2].random_(9000)
    graph.replay()
    assert_close(got, with_gradients(ops.linear_cross_entropy, *args))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduction": "average"}, 'reduction must be "mean", "sum" or "none"'),
        ({"bias": torch.zeros(8)}, r"bias must be \[classes\]"),
        ({"soft_cap": 0.0}, "soft_cap must be positive and finite"),
        ({"soft_cap": torch.inf}, "soft_cap must be positive and finite"),
        ({"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(opforge.Error, match=message):
        ops.linear_cross_entropy(*arguments(4, 8, 9), **options)


def test_the_manuals_example():
    names = {}
    for example in blocks("docs/operators/linear_cross_entropy.md", "python"):
        exec(example, names)
    assert names["weight"].grad.any()
