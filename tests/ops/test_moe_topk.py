import importlib

import pytest
import torch
from torch.testing import assert_close

import opforge
from opforge import ops

NAN, INF = torch.nan, torch.inf


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["vendor", "reference"])
def kind(request):
    with opforge.policy(prefer=request.param, strict=True):
        yield request.param


def with_gradient(function, logits, *args, **options):
    logits = logits.clone().requires_grad_()
    weights, ids = function(logits, *args, **options)
    return weights, ids, *torch.autograd.grad(weights, logits, (ids % 7 - 3).to(weights.dtype))


def plain(logits, k, normalize):
    ids = logits.argsort(descending=True, stable=True)[:, :k]
    weights = logits.softmax(-1).gather(-1, ids)
    return weights / weights.sum(-1, keepdim=True) if normalize else weights, ids


# Either side of each size at which a kernel takes another path, or its tree another level.
@pytest.mark.parametrize(
    ("experts", "k"),
    [
        (8, 8),
        (64, 9),
        (65, 65),
        (256, 32),
        (257, 32),
        (257, 33),
        (1100, 3),
        (4097, 5),
        (4200, 2100),
    ],
)
@pytest.mark.parametrize("normalize", [True, False])
def test_the_order_is_that_of_a_stable_sort(kind, device, experts, k, normalize):
    logits = torch.randn(8, experts, device=device)
    logits[1] = logits[1].round()
    logits[2] = 0.5
    logits[3, :-1] = -INF
    logits[4, : experts // 2] = -INF
    logits[5] = logits[5].sort().values - 50
    logits[6, ::256] += 10  # All the best fall to one register of one GPU thread.

    got = with_gradient(ops.moe_topk, logits, k, normalize)

    assert_close(got, with_gradient(plain, logits, k, normalize))


@pytest.mark.parametrize(("experts", "k"), [(4, 3), (300, 20), (5000, 70)])
def test_nan_ranks_above_infinity_and_gives_real_experts(kind, device, experts, k):
    values = torch.tensor([NAN, INF, 1, 0, -INF], device=device)
    logits = values[torch.randint(5, (6, experts))]
    logits[3, :-2] = torch.randn(experts - 2)
    logits[0], logits[1], logits[2, :-2] = -INF, INF, -INF
    logits[2:, -2:] = values[:2]

    weights, ids = ops.moe_topk(logits, k)

    assert torch.equal(ids.cpu(), logits.cpu().argsort(descending=True, stable=True)[:, :k])
    assert weights.isnan().all()


@pytest.mark.parametrize("family", ["DeepseekV3:deepseek_v3", "Glm4Moe:glm4_moe"])
@pytest.mark.parametrize(
    ("experts", "k", "groups", "top_groups", "normalize"),
    [
        (256, 8, 8, 4, True),
        (160, 8, 1, 1, True),
        (18, 6, 6, 2, False),
        (600, 7, 3, 2, True),
        (600, 40, 300, 31, True),
    ],
)
def test_it_routes_as_transformers_does(
    kind, device, family, experts, k, groups, top_groups, normalize
):
    prefix, name = family.split(":")
    models = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    config = getattr(models, f"{prefix}Config")(
        hidden_size=experts,
        n_routed_experts=experts,
        num_experts_per_tok=k,
        n_group=groups,
        topk_group=top_groups,
        norm_topk_prob=normalize,
        routed_scaling_factor=2.5,
    )
    router = getattr(models, f"{prefix}TopkRouter")(config).to(device)
    torch.nn.init.eye_(router.weight)
    # Every biased score is negative, so an excluded expert that was set to zero would win.
    bias = router.e_score_correction_bias.normal_(-2, 0.1)
    logits = torch.randn(33, experts, device=device)

    weights, ids, gradient = with_gradient(
        ops.moe_topk, logits, k, normalize, "sigmoid", bias, groups, top_groups, 2.5
    )

    their_weights, their_ids, their_gradient = with_gradient(lambda x: router(x)[1:], logits)
    assert torch.equal(ids.sort().values, their_ids.sort().values)
    assert_close(weights.gather(1, ids.argsort()), their_weights.gather(1, their_ids.argsort()))
    assert_close(gradient, their_gradient)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("experts", "k", "groups"),
    [(256, 8, 8), (256, 20, 1), (1500, 9, 3), (1500, 30, 3), (900, 9, 300)],
)
@pytest.mark.parametrize("biased", [False, True])
def test_a_full_gpu_routes_each_token_as_an_idle_one_does(experts, k, groups, biased):
    logits, bias = torch.randn(9, experts, device="cuda"), torch.randn(experts, device="cuda") / 10
    rule = (True, "sigmoid", bias, groups, groups // 2 + 1) if biased else (False,)

    many = with_gradient(ops.moe_topk, logits.repeat(200, 1), k, *rule)

    few = with_gradient(ops.moe_topk, logits, k, *rule)
    assert_close(many, [each.repeat(200, 1) for each in few])


def test_the_bias_chooses_but_does_not_weigh(kind, device):
    logits = torch.tensor([[1.0, 2, 3, 4]], device=device).log().requires_grad_()
    bias = torch.tensor([1.0, 0, 0, 0], device=device, requires_grad=True)

    weights, ids = ops.moe_topk(logits, 2, False, bias=bias, scale=10.0)
    weights.sum().backward()

    assert ids.tolist() == [[0, 3]]
    assert_close(weights.cpu(), torch.tensor([[1.0, 4]]))
    assert_close(logits.grad.cpu(), torch.tensor([[0.5, -1, -1.5, 2]]))
    assert bias.grad is None


@pytest.mark.parametrize("size", [2, 20, 3000])
def test_masks_ties_and_nan_in_groups(kind, device, size):
    logits = torch.full((4, 4, size), -INF, device=device)
    logits[1, 3, 1] = 0
    logits[2, 1:, :2] = 0
    logits[3, 0], logits[3, 2, -1] = 5, NAN
    bias = torch.zeros(4, size, device=device)
    options = {"scoring": "sigmoid", "bias": bias.view(-1), "groups": 4, "top_groups": 1}

    weights, ids = ops.moe_topk(logits.flatten(1), 2, **options)
    bias.fill_(-INF)[3, 0] = 0
    _, among_masked = ops.moe_topk(logits[:1].flatten(1), 2, **options)

    assert (ids // size).tolist() == [[0, 0], [3, 3], [1, 1], [2, 2]]
    assert (ids % size).tolist() == [[0, 1], [1, 0], [0, 1], [size - 1, 0]]
    assert weights[:3].tolist() == [[0, 0], [1, 0], [0.5, 0.5]]
    assert among_masked.tolist() == [[0, 1]]


def test_a_softmax_over_chosen_scores_that_underflow_or_are_nan(kind, device):
    logits = torch.tensor([[-500.0, -500, 0], [0, 0, NAN]], device=device)

    weights, ids = ops.moe_topk(logits, 2, bias=torch.tensor([2.0, 2, 0], device=device))

    assert ids.tolist() == [[0, 1], [0, 1]]
    assert weights[0].tolist() == [0.5, 0.5]
    assert weights[1].isnan().all()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [True, False])
def test_second_derivatives(scoring, normalize):
    logits, bias = torch.randn(3, 8).double().requires_grad_(), torch.randn(8)

    def weights(logits):
        return ops.moe_topk(logits, 3, normalize, scoring, bias, 4, 2, 1.5)[0]

    assert torch.autograd.gradgradcheck(weights, logits, fast_mode=True)


def test_grouped_routing_compiles_whole_for_any_number_of_tokens(device):
    bias = torch.randn(16, device=device)

    def route(logits):
        return ops.moe_topk(logits, 3, scoring="sigmoid", bias=bias, groups=4, top_groups=2)

    compiled = torch.compile(route, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (70, "fail_on_recompile")):
        logits = torch.randn(tokens, 16, device=device)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradient(compiled, logits), with_gradient(route, logits))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be from 1 to the number of experts"),
        ({"k": 13}, "k must be from 1 to the number of experts"),
        ({"scoring": "tanh"}, 'scoring must be "softmax" or "sigmoid"'),
        ({"bias": torch.zeros(1, 12)}, r"bias must be \[experts\]"),
        ({"groups": 0}, "top_groups must be from 1 to groups"),
        ({"groups": 2, "top_groups": 3}, "top_groups must be from 1 to groups"),
        ({"groups": 5}, "groups must divide the number of experts"),
        ({"groups": 12, "top_groups": 6}, "a group must have at least two experts"),
        ({"groups": 4, "k": 4}, "top_groups groups must hold k experts"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(opforge.Error, match=message):
        ops.moe_topk(torch.randn(2, 12), **{"k": 2} | options)
