import pytest
import torch
from torch.distributions import Categorical
from torch.testing import assert_close

import opforge
from opforge import ops
from support.docs import blocks

BOTH = {"with_entropy": True, "with_accuracy": True}


def arguments(tokens, classes, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(tokens, 8), torch.randn(classes, 8), torch.randn(classes)
    target = torch.randint(classes, (tokens,))
    target[::2] = (hidden @ weight.T + bias).argmax(1)[::2]
    target[::5] = -100
    leaves = [each.to(device, dtype).requires_grad_() for each in (hidden, weight, bias)]
    return leaves, target.to(device)


def plain(hidden, weight, bias, target, scale=1.0, soft_cap=None):
    logits = (hidden @ weight.T + bias) * scale
    logits = soft_cap * (logits / soft_cap).tanh() if soft_cap else logits
    chances, kept = Categorical(logits=logits), target != -100
    picked = chances.log_prob(target.clamp(min=0))
    return picked.where(kept, 0), chances.entropy().where(kept, 0), logits.argmax(1) == target


def ours(hidden, weight, bias, target, **options):
    return ops.linear_log_probs(hidden, weight, target, bias=bias, **options)


def gradients(results, leaves):
    """Each token of each result has a weight of its own."""
    weights = torch.linspace(-1, 2, len(results[0]), device=results[0].device)
    total = sum((each * weights.roll(i)).sum() for i, each in enumerate(results))
    return torch.autograd.grad(total, leaves)


@pytest.mark.parametrize("terms", [{}, {"scale": 0.7, "soft_cap": 9.0}], ids=["plain", "capped"])
@pytest.mark.parametrize("trained", [1, 2], ids=["log_probs", "entropy too"])
def test_it_matches_a_categorical_distribution_across_chunks(terms, trained, device):
    leaves, target = arguments(70, 17000, device)

    got = ours(*leaves, target, with_entropy=trained == 2, with_accuracy=True, **terms)

    expected = plain(*leaves, target, **terms)
    assert_close(got[:trained], expected[:trained], rtol=1e-5, atol=2e-5)
    assert got[2].tolist() == expected[2].tolist() and 0 < got[2].sum() < 70
    close = {"rtol": 1e-4, "atol": 1e-4}
    assert_close(gradients(got[:trained], leaves), gradients(expected[:trained], leaves), **close)


def test_the_entropy_alone_may_be_trained():
    leaves, target = arguments(6, 9)
    got, expected = ours(*leaves, target, **BOTH)[1], plain(*leaves, target)[1]
    assert_close(gradients([got], leaves), gradients([expected], leaves))


def test_what_is_not_asked_for_is_none():
    leaves, target = arguments(4, 9)
    assert ours(*leaves, target)[1:] == (None, None)
    assert opforge.which(ops.linear_log_probs, *leaves[:2], target).impl == "portable.torch"


@pytest.mark.parametrize("precompute", ["none", "all"])
def test_a_sum_is_trained_and_its_entropy_is_a_metric(precompute, device):
    leaves, target = arguments(70, 17000, device)

    total, entropy, _ = ours(*leaves, target, reduction="sum", precompute=precompute, **BOTH)

    expected = plain(*leaves, target)
    assert_close((total, entropy), (expected[0].sum(), expected[1]), rtol=1e-5, atol=2e-5)
    assert not entropy.requires_grad
    got, right = (torch.autograd.grad(each / 7, leaves) for each in (total, expected[0].sum()))
    assert_close(got, right, rtol=1e-4, atol=1e-5)


def test_masked_classes_add_nothing_to_the_entropy(device):
    (hidden, weight, bias), _ = arguments(3, 20000, device)
    allowed = torch.tensor([5, 17000, 19999], device=device)
    mask = torch.full_like(bias, -torch.inf).index_fill(0, allowed, 0)

    got = ours(hidden, weight, bias + mask, allowed, **BOTH)

    expected = plain(hidden, weight[allowed], bias[allowed], torch.arange(3, device=device))
    assert_close(got, expected)
    leaves = hidden, weight, bias
    assert_close(gradients(got[:2], leaves), gradients(expected[:2], leaves))


def test_a_tie_goes_to_the_first_class_as_in_argmax(device):
    weight = torch.zeros(20000, 1, device=device)
    weight[[7, 9, 18000]] = 1
    hidden, target = torch.ones(4, 1, device=device), torch.tensor([7, 9, 18000, 0], device=device)
    assert ours(hidden, weight, None, target, **BOTH)[2].tolist() == [True, False, False, False]


def test_second_derivatives():
    leaves, target = arguments(3, 4, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda *leaves: ours(*leaves, target, soft_cap=5.0, **BOTH)[:2], leaves, fast_mode=True
    )


def test_the_entropys_gradient_cannot_be_precomputed():
    leaves, target = arguments(4, 9)
    with pytest.raises(opforge.Error, match="entropy's gradient cannot be precomputed"):
        ours(*leaves, target, with_entropy=True, precompute="hidden")


def test_the_manuals_example():
    names = {}
    for example in blocks("docs/operators/linear_log_probs.md", "python"):
        exec(example, names)
    assert names["weight"].grad.any()
