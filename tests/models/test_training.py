import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import opforge
from opforge import ops
from support.models import (
    DENSE,
    SPARSE,
    VOCABULARY,
    batch,
    compare,
    gradients,
    loaded,
    operators_of,
    pair,
    step,
    tiny,
)

TRAINED = {"rms_norm", "add_rms_norm", "rope", "swiglu", "linear_cross_entropy"}
ROUTED = {"moe_topk", "moe_permute", "grouped_matmul", "moe_unpermute"}


def train_both(stock, fast, device="cpu", **options):
    """A step, then another on the same new weights."""
    for seed in range(2):
        inputs = batch(device, seed) | options
        compare(lambda model, inputs=inputs: step(model, inputs), stock, fast)
        torch.optim.SGD(stock.parameters(), lr=0.02).step()
        fast.load_state_dict(stock.state_dict())


@pytest.mark.parametrize("family", DENSE + SPARSE)
def test_training_matches_the_stock_model_and_runs_our_kernels(family, device):
    with opforge.trace() as calls:
        train_both(*pair(family, device), device)

    gate = {"gemma3_text": {"geglu"}, "gpt_oss": set()}.get(family, {"swiglu"})
    expected = TRAINED - {"swiglu"} | gate | (ROUTED if family in SPARSE else set())
    expected |= {f"{name}_backward" for name in expected - {"moe_permute"}}
    assert {call.op.replace("_recompute", "") for call in calls} == expected
    assert not [call for call in calls if call.impl == "reference.torch"]


@pytest.mark.parametrize("output", [0, 1])
@pytest.mark.parametrize("name", sorted(TRAINED))
def test_the_comparison_fails_when_a_backward_pass_is_off_by_a_thousandth(
    name, output, monkeypatch
):
    backward = "swiglu_recompute_backward" if name == "swiglu" else f"{name}_backward"
    right = getattr(ops, backward)

    def wrong(*args):
        return [each * 1.001 if i == output else each for i, each in enumerate(right(*args))]

    monkeypatch.setattr(ops, backward, wrong)
    with pytest.raises(AssertionError, match="not close"):
        train_both(*pair())


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_the_routers_balancing_loss_is_kept(family):
    stock, fast = pair(family, router_aux_loss_coef=0.5)
    train_both(stock, fast, output_router_logits=True)
    got, expected = (model(**batch(), output_router_logits=True) for model in (fast, stock))
    assert_close(got.aux_loss, expected.aux_loss)


def test_accumulated_gradients_match_even_when_a_batch_has_no_label():
    batches = [batch(seed=seed) for seed in range(3)]
    batches[1]["labels"].fill_(-100)
    count = sum((each["labels"][:, 1:] != -100).sum() for each in batches)

    def accumulate(model):
        losses = [model(**each, num_items_in_batch=count).loss for each in batches]
        for loss in losses:
            loss.backward()
        return gradients(model) | {"losses": torch.stack(losses)}

    compare(accumulate, *pair(tie_word_embeddings=True))


def test_labels_that_are_shifted_already():
    train_both(*pair(), shift_labels=batch(seed=9)["labels"])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_gradient_checkpointing(family, reentrant, device):
    stock, fast = pair(family, device)
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    train_both(stock, fast, device, use_cache=False)


def test_an_encoder_and_decoder():
    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, feed_forward_proj="gated-gelu", decoder_start_token_id=0, **sizes
    )
    torch.manual_seed(0)
    config.dropout_rate = 0.0
    stock = loaded(transformers.T5ForConditionalGeneration(config)).train()
    fast = copy.deepcopy(stock)
    opforge.accelerate(fast)
    train_both(stock, fast)
    assert "linear_cross_entropy" in operators_of(fast)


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
    assert [call.op for call in calls] == ["swiglu", "swiglu_recompute_backward"]
    assert flops[0] == flops[1]


def test_recomputation_keeps_the_policy(device):
    mlp = pair(device=device)[1].model.layers[0].mlp
    with opforge.policy(prefer="reference"):
        total = mlp(torch.randn(5, 32, device=device)).sum()
    with opforge.trace() as calls:
        total.backward()
    assert {call.impl for call in calls} == {"reference.torch"}


def test_recomputation_uses_the_weights_of_the_forward_pass():
    def with_other_weights(model):
        others = {name: torch.nn.Parameter(each * 2) for name, each in model.named_parameters()}
        torch.func.functional_call(model, others, kwargs=batch()).loss.backward()
        return {name: each.grad for name, each in others.items()}

    compare(with_other_weights, *pair(mlp_bias=True))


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
        compare(lambda model: step(model, inputs), stock, compiled)
    assert {call.op for call in calls} >= TRAINED | ROUTED


def test_layers_can_be_compiled_one_by_one():
    model = tiny()
    report = opforge.accelerate(model)
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    assert operators_of(model, use_cache=False) == TRAINED
    assert not report.bypassed


@pytest.mark.slow
def test_inductor_follows_accelerate_and_undo(device):
    model, inputs = tiny(device=device, num_hidden_layers=1), batch(device) | {"use_cache": False}
    stock = copy.deepcopy(model)
    report = opforge.accelerate(model)
    compiled = torch.compile(model, fullgraph=True)
    for wanted in (TRAINED, set()):
        with opforge.trace() as calls:
            compare(lambda each: step(each, inputs), stock, compiled)
        assert {call.op for call in calls} & TRAINED == wanted
        report.undo()
