"""sample, against transformers' own logits processors."""

import pytest
import torch
import transformers

from opforge import ops
from support.library import LIBRARY


def stock_probabilities(logits, history, banned, options):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0)),
        transformers.SuppressTokensLogitsProcessor(banned),
        transformers.TemperatureLogitsWarper(options.get("temperature", 1.0)),
        transformers.TopKLogitsWarper(options.get("top_k", logits.shape[1])),
        transformers.TopPLogitsWarper(options.get("top_p", 1.0)),
        transformers.MinPLogitsWarper(options.get("min_p", 0.0)),
    ]
    return transformers.LogitsProcessorList(steps)(history, logits.double()).softmax(1)[0]


@pytest.mark.parametrize(("classes", "draws"), [(61, 500), (20011, 40), (300007, 4)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "top_k": 7},
        {"temperature": 1.5, "top_p": 0.7},
        {"top_k": 2000, "top_p": 0.95},
        {"min_p": 0.1, "repetition_penalty": 1.4},
        {"repetition_penalty": 2.0, "temperature": 3.0, "top_k": 30, "top_p": 0.9, "min_p": 0.2},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_draws_invert_the_stock_distribution(options, classes, draws, device):
    logits = torch.randn(1, classes, generator=torch.Generator().manual_seed(classes)) * 3
    ranked = logits.argsort(descending=True)
    history, banned = ranked[:, ::3], ranked[0, 1:3].tolist()
    seen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, history, True)
    uniform = (torch.arange(draws) + 0.5) / draws
    given = (logits.expand(draws, -1), uniform, seen.expand(draws, -1), torch.tensor([-1, *banned]))

    got = ops.sample(*(each.to(device) for each in given), **options).cpu()

    probabilities = stock_probabilities(logits, history, banned, options)
    own, end = probabilities[got], probabilities.cumsum(0)[got]
    assert (own > 0).all()
    assert ((end - own - 2e-4 <= uniform) & (uniform <= end + 2e-4)).all()


def test_the_argmax_is_the_lowest_of_equals_that_is_not_banned(device):
    logits = torch.zeros(2, 128256, device=device)
    logits[0, [5, 70000, 128255]] = logits[1, 128255] = 1

    assert ops.sample(logits, banned=torch.tensor([5], device=device)).tolist() == [70000, 128255]


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 0.0}, {"top_p": 0.1}, {"min_p": 1.0}])
def test_equal_scores_stay_together_and_the_ends_of_uniform_stay_inside(cut, device):
    logits = torch.full((3, 9000), -1.0, device=device)
    logits[:, [300, 4000, 8000]] = 20
    uniform = torch.tensor([0, 0.5, 1 - 2**-24], device=device)

    assert ops.sample(logits, uniform, **cut).tolist() == [300, 4000, 8000]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_with_no_distribution_still_gives_a_class(value, device):
    logits, uniform = torch.full((1, 300), value, device=device), torch.rand(1, device=device)

    assert 0 <= ops.sample(logits).item() < 300
    assert 0 <= ops.sample(logits, uniform, top_k=5, top_p=0.5).item() < 300


@pytest.mark.parametrize(
    ("uniform", "top_p", "allowed"),
    [(0.3, 1.0, [1]), (0.6, 1.0, [1, 2]), (0.99, 0.7, [2]), (0.0, 0.8, [0, 1])],
)
def test_verify_allows_a_second_answer_only_on_a_boundary(uniform, top_p, allowed):
    check = LIBRARY.operators["sample"].contract.accuracy["out"].function
    logits = torch.tensor([0.15, 0.45, 0.35, 0.05]).log().expand(6, -1)
    ids = torch.arange(-1, 5)

    right = check(ids, None, logits, torch.full((6,), uniform), None, None, 1, 1, 0, top_p, 0)

    assert ids[right].tolist() == allowed
