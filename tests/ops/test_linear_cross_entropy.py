import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import opforge
from opforge import ops
from support.docs import blocks


def arguments(tokens, width, classes, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, width), torch.randn(classes, width) / width**0.5
    target = torch.randint(classes, (tokens,))
    target[::5] = -100
    leaves = (each.to(device, dtype).requires_grad_() for each in (hidden, weight))
    return *leaves, target.to(device)


def plain(hidden, weight, target, **options):
    return cross_entropy((hidden @ weight.T).float(), target, **options)


def with_gradients(function, *args, **options):
    loss = function(*args, **options)
    upstream = torch.linspace(1, 3, loss.numel(), device=loss.device).view(loss.shape)
    return loss, *torch.autograd.grad(loss, args[:2], upstream)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_it_matches_cross_entropy_across_chunks(reduction, device):
    args = arguments(37, 16, 20001, device)
    got = with_gradients(ops.linear_cross_entropy, *args, reduction=reduction)
    assert_close(got, with_gradients(plain, *args, reduction=reduction), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("tokens", "width"), [(16, 8), (9, 13), (3000, 8)])
def test_bfloat16_gradients_lose_nothing_to_chunks(tokens, width, device):
    # The float32 sum borrows rows of the weight's gradient, in the last two chunks, or is too big.
    hidden, weight, target = args = arguments(tokens, width, 8200, device, torch.bfloat16)
    exact = with_gradients(plain, hidden.float(), weight.float(), target)
    got, usual = with_gradients(ops.linear_cross_entropy, *args), with_gradients(plain, *args)
    for ours, theirs, right in zip(got, usual, exact, strict=True):
        assert (ours - right).norm() <= 1.2 * (theirs - right).norm() + 1e-5


def test_full_logits_never_exist():
    args = arguments(64, 4, 100_000)
    with torch.profiler.profile(profile_memory=True) as profile:
        with_gradients(ops.linear_cross_entropy, *args)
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


def test_an_unknown_reduction_is_refused():
    with pytest.raises(opforge.Error, match='reduction must be "mean", "sum" or "none"'):
        ops.linear_cross_entropy(*arguments(4, 8, 9), reduction="average")


def test_the_manuals_example():
    names = {}
    exec(blocks("docs/operators/linear_cross_entropy.md", "python")[0], names)
    assert names["weight"].grad.any()
