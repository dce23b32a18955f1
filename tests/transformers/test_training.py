import copy

import pytest
import torch
from torch.testing import assert_close

import opforge
from opforge import ops
from support.models import DENSE, SPARSE, batch, pair, tiny

TRAINED = {"rms_norm", "add_rms_norm", "rope", "swiglu", "linear_cross_entropy"}
ROUTED = {"moe_topk", "moe_permute", "grouped_matmul", "moe_unpermute"}


def step(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | gradients(model)


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_same(got, expected):
    assert_close(got, expected, rtol=1e-3, atol=2e-5)


def train_both(stock, fast, device="cpu", **options):
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.02) for model in (stock, fast)]
    for seed in range(3):
        inputs = batch(device, seed) | options
        assert_same(step(fast, inputs), step(stock, inputs))
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("family", DENSE + SPARSE)
def test_training_matches_the_stock_model_and_runs_our_kernels(family, device):
    with opforge.trace() as calls:
        train_both(*pair(family, device), device)

    expected = TRAINED | {f"{name}_backward" for name in TRAINED}
    assert {call.op for call in calls} >= expected | (ROUTED if family in SPARSE else set())
    assert not [call for call in calls if call.op in expected and call.impl == "reference.torch"]


@pytest.mark.parametrize("output", [0, 1])
@pytest.mark.parametrize("name", sorted(TRAINED))
def test_the_comparison_fails_when_a_backward_pass_is_one_percent_off(name, output, monkeypatch):
    right = getattr(ops, f"{name}_backward")

    def wrong(*args):
        return [each * 1.01 if i == output else each for i, each in enumerate(right(*args))]

    monkeypatch.setattr(ops, f"{name}_backward", wrong)
    with pytest.raises(AssertionError, match="not close"):
        train_both(*pair())


@pytest.mark.parametrize("family", SPARSE)
def test_the_routers_balancing_loss_is_kept(family):
    stock, fast = pair(family, router_aux_loss_coef=0.5)
    train_both(stock, fast, output_router_logits=True)
    got, expected = (model(**batch(), output_router_logits=True) for model in (fast, stock))
    assert_same(got.aux_loss, expected.aux_loss)


def test_accumulated_gradients_match_even_when_a_batch_has_no_label():
    batches = [batch(seed=seed) for seed in range(3)]
    batches[1]["labels"].fill_(-100)
    count = sum((each["labels"][:, 1:] != -100).sum() for each in batches)
    results = []
    for model in pair(tie_word_embeddings=True):
        losses = [model(**each, num_items_in_batch=count).loss for each in batches]
        for loss in losses:
            loss.backward()
        results.append(gradients(model) | {"losses": torch.stack(losses)})
    assert_same(*results)


def test_labels_that_are_shifted_already():
    train_both(*pair(), shift_labels=batch(seed=9)["labels"])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_gradient_checkpointing(family, reentrant, device):
    stock, fast = pair(family, device)
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    train_both(stock, fast, device, use_cache=False)


def test_frozen_weights_get_no_gradient():
    models = pair()
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("q_proj" in name)
    train_both(*models)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_bfloat16_is_as_accurate_as_the_stock_model(family, autocast, device):
    # With every expert chosen, rounding cannot change the routing.
    stock, fast = pair(family, device, num_experts_per_tok=4, experts_implementation="eager")
    inputs = batch(device)
    exact = step(copy.deepcopy(stock), inputs)

    def error(model):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = (model if autocast else model.bfloat16())(**inputs).loss
        loss.backward()
        return sum((got - exact[name]).norm() for name, got in gradients(model).items())

    assert error(fast) < 1.5 * error(stock)


def test_swiglus_output_is_recomputed_but_not_the_product_after_it():
    from torch.utils.flop_counter import FlopCounterMode

    flops = []
    for model in pair():
        x = torch.randn(5, 32, requires_grad=True)
        with opforge.trace() as calls, FlopCounterMode(display=False) as counter:
            model.model.layers[0].mlp(x).sum().backward()
        flops.append(counter.get_total_flops())
    assert [call.op for call in calls] == ["swiglu", "swiglu", "swiglu_backward"]
    assert flops[0] == flops[1]


def test_recomputation_keeps_the_policy(device):
    mlp = pair(device=device)[1].model.layers[0].mlp
    with opforge.policy(prefer="reference"):
        total = mlp(torch.randn(5, 32, device=device)).sum()
    with opforge.trace() as calls:
        total.backward()
    assert {call.impl for call in calls} == {"reference.torch"}


def test_recomputation_uses_the_weights_of_the_forward_pass():
    results = []
    for model in pair(mlp_bias=True):
        others = {name: torch.nn.Parameter(each * 2) for name, each in model.named_parameters()}
        torch.func.functional_call(model, others, kwargs=batch()).loss.backward()
        results.append({name: each.grad for name, each in others.items()})
    assert_same(*results)


def test_a_weight_edited_before_the_backward_pass_is_an_error():
    mlp = pair()[1].model.layers[0].mlp
    total = mlp(torch.randn(5, 32)).sum()
    mlp.down_proj.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_training_where_saved_tensor_hooks_are_forbidden():
    with torch.autograd.graph.disable_saved_tensors_hooks("forbidden"):
        train_both(*pair())


def test_torch_compile_makes_one_graph(device):
    stock, fast = pair("qwen3_moe", device)
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    inputs = batch(device) | {"use_cache": False}
    with opforge.trace() as calls:
        loss = compiled(**inputs).loss
        loss.backward()
    assert_same({"loss": loss.detach()} | gradients(fast), step(stock, inputs))
    assert {call.op for call in calls} >= TRAINED | ROUTED


@pytest.mark.slow
def test_inductor_follows_accelerate_and_undo(device):
    model, inputs = tiny(device=device, num_hidden_layers=1), batch(device) | {"use_cache": False}
    expected = step(model, inputs)
    report = opforge.accelerate(model)
    compiled = torch.compile(model, fullgraph=True)
    for wanted in (TRAINED, set()):
        model.zero_grad()
        with opforge.trace() as calls:
            compiled(**inputs).loss.backward()
        assert_same(gradients(model) | {"loss": expected["loss"]}, expected)
        assert {call.op for call in calls} & TRAINED == wanted
        report.undo()
