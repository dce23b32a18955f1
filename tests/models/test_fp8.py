"""accelerate(matmul="fp8"). On the CPU the references run, and round as the kernels do."""

import copy
import pickle
from collections import Counter

import peft
import pytest
import torch
from torch.testing import assert_close

import opforge
from opforge.models.fp8.products import require_fp8
from support.docs import blocks
from support.models import batch, gradients, step, tiny

# With the usual 0.2, a tiny model magnifies any rounding too much for a close comparison.
CALM = {"initializer_range": 0.02}
LINEARS = 14


def in_fp8(family="llama", device="cpu", **settings):
    model = tiny(family, device, **CALM | settings)
    return model, opforge.accelerate(model, matmul="fp8")


def counted(function):
    with opforge.trace() as calls:
        result = function()
    return Counter(
        call.op for call in calls if "quantize" in call.op or "scaled" in call.op
    ), result


def assert_rounded_to_fp8(got, stock):
    """A product of e5m2 and e4m3 is off by 6%, and a gradient passes through a few."""
    assert got.keys() == stock.keys()
    assert_close(got["loss"], stock["loss"], rtol=2e-3, atol=0)
    errors = {
        name: ((got[name] - each).float().norm() / each.float().norm()).item()
        for name, each in stock.items()
        if "k_proj.bias" not in name  # Softmax cancels most of it.
    }
    assert 0.03 < max(errors.values()) < 0.3, errors


def test_a_layer_quantises_each_activation_once(device):
    model, report = in_fp8(device=device)

    counts, got = counted(lambda: step(model, batch(device)))

    assert_rounded_to_fp8(got, step(tiny(device=device, **CALM), batch(device)))
    # For each layer: 6 products forward and 8 backward; 6 activations, and 4 weights twice.
    assert counts == {"scaled_matmul": 28, "quantize_transpose": 28, "quantize_swiglu": 4}
    changed = [name for name, used in report.replaced.items() if "scaled_matmul" in used]
    assert len(changed) == LINEARS and "lm_head" not in changed
    assert not report.bypassed


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"mlp_bias": True, "attention_bias": True}),
        ("qwen2", {"hidden_size": 36, "intermediate_size": 51}),
        ("gemma3_text", {}),
        ("phi3", {}),
        ("olmo", {"clip_qkv": 0.2}),  # It edits the layers' results in place.
    ],
)
def test_other_layers(family, settings, device):
    model, report = in_fp8(family, device, **settings)

    got = step(model, batch(device))

    assert_rounded_to_fp8(got, step(tiny(family, device, **CALM | settings), batch(device)))
    assert not report.bypassed


def test_a_router_is_left_as_it_is():
    model = torch.nn.Sequential(torch.nn.Module())
    model[0].gate, model[0].experts = (
        torch.nn.Linear(16, 2),
        torch.nn.Sequential(torch.nn.Linear(16, 16)),
    )

    report = opforge.accelerate(model, matmul="fp8")

    assert list(report.replaced) == ["0.experts.0"]
    assert "routes tokens" in report.left["0.gate"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(reentrant, device):
    model, _ = in_fp8(device=device, attn_implementation="eager")
    expected = step(model, batch(device))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    counts, got = counted(lambda: step(model, batch(device)))

    assert_close(got, expected, rtol=0, atol=1e-7 * (device != "cpu"))
    if device == "cpu":  # A GPU repeats the forward pass in a thread that the trace does not see.
        assert counts["scaled_matmul"] == 28 + 2 * (6 if reentrant else 5)


def test_gradients_accumulate(device):
    model, _ = in_fp8(device=device)
    one, other = (step(model, batch(device, seed)) for seed in (0, 1))

    model.zero_grad()
    for seed in (0, 1):
        model(**batch(device, seed)).loss.backward()

    assert_close(gradients(model), {name: one[name] + other[name] for name in gradients(model)})


def test_autocast_keeps_float32_masters(device):
    (model, _), stock = in_fp8(device=device), tiny(device=device, **CALM)

    with torch.autocast(device, torch.bfloat16):
        assert_rounded_to_fp8(got := step(model, batch(device)), step(stock, batch(device)))

    assert {each.dtype for each in got.values()} == {torch.float32}


@pytest.mark.parametrize(("tokens", "weight_bytes"), [(48, 0), (64, 3 * 32 * 48)])
def test_codes_of_inputs_are_kept_and_of_weights_if_they_are_small(tokens, weight_bytes, device):
    mlps = [
        each.model.layers[0].mlp for each in (in_fp8(device=device)[0], tiny(device=device, **CALM))
    ]
    x = torch.randn(2, tokens // 2, 32, device=device, requires_grad=True)
    kept = []

    with torch.autocast(device, torch.bfloat16):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            out = mlps[0](x)
        expected = mlps[1](x)

    inputs, gate_and_up, scales = tokens * (32 + 48), tokens * 2 * 48 * 2, 4 * 4
    held = sum(each.nbytes for each in kept if not isinstance(each, torch.nn.Parameter))
    assert held == inputs + gate_and_up + weight_bytes + scales
    assert out.dtype is torch.bfloat16
    (got,), (exact,) = (torch.autograd.grad(each, x, x.detach()) for each in (out, expected))
    assert (got - exact).norm() < 0.15 * exact.norm()


def test_a_loss_scaler_sees_an_overflow(device):
    model, _ = in_fp8(device=device)
    weights = list(model.model.layers[0].mlp.parameters())
    before = copy.deepcopy(weights)
    optimizer, scaler = torch.optim.SGD(weights, 1.0), torch.amp.GradScaler(device, 2.0**40)

    with torch.autocast(device, torch.float16):
        out = model.model.layers[0].mlp(torch.randn(5, 32, device=device))
    scaler.scale(out.float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()

    assert scaler.get_scale() == 2.0**39
    assert_close(weights, before, rtol=0, atol=0)


def test_a_hook_on_a_linear_layer_runs_and_fp8_stays():
    model, _ = in_fp8()
    seen = []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *given: seen.append(given[2]))

    counts, got = counted(lambda: step(model, batch()))

    assert_rounded_to_fp8(got, step(tiny(**CALM), batch()))
    assert len(seen) == 1 and counts["scaled_matmul"] == 28 + 3


def test_evaluation_and_generate_use_the_models_own_dtype():
    (model, report), stock = in_fp8(), tiny(**CALM).eval()
    options = {"input_ids": batch()["input_ids"][:1], "max_new_tokens": 4, "do_sample": False}
    model.eval()

    counts, (loss, tokens) = counted(lambda: (model(**batch()).loss, model.generate(**options)))

    assert not counts and report.generation.path == "fused"
    assert_close((loss, tokens), (stock(**batch()).loss, stock.generate(**options)))
    assert "model.layers.0.mlp.up_proj" in report.bypassed


@pytest.mark.parametrize("when", ["before", "after"])
def test_lora_stays_in_its_dtype_and_the_report_says_so(when):
    model = tiny(**CALM)
    report = opforge.accelerate(model, matmul="fp8") if when == "before" else None
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
    report = report or opforge.accelerate(model, matmul="fp8")

    counts, got = counted(lambda: step(model, batch()))

    assert not counts and len(got) == 1 + 8
    assert "Linear: its weight is frozen" in str(report) and "scaled_matmul" not in str(report)


def test_a_layer_that_peft_copies_follows_the_models_mode():
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["down_proj"])
    model = peft.get_peft_model(in_fp8()[0], config)
    assert counted(lambda: model.train()(**batch()))[0]["scaled_matmul"] == 2
    assert not counted(lambda: model.eval()(**batch()))[0]


def test_copies_stay_in_fp8_and_undo_restores_the_model():
    model, report = in_fp8()
    expected = step(model, batch())
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert "it is accelerated already" in opforge.accelerate(model, matmul="fp8").left.values()

    report.undo()

    stock = tiny(**CALM)
    assert [vars(each).keys() for each in model.model.layers.modules()] == [
        vars(each).keys() for each in stock.model.layers.modules()
    ]
    assert_close(step(model, batch()), step(stock, batch()), rtol=0, atol=0)
    model.eval()
    for twin in twins:
        assert_close(step(twin, batch()), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_compiled_model_stays_in_fp8():
    model, report = in_fp8(num_hidden_layers=1)
    compiled = torch.compile(model.model.layers[0].mlp, backend="aot_eager", fullgraph=True)
    x = torch.randn(9, 32)

    counts, _ = counted(lambda: compiled(x).sum().backward())

    assert counts["scaled_matmul"] == 7  # Of nine: x needs no gradient.
    assert "model.layers.0.mlp.up_proj" not in report.bypassed


def test_a_gpu_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")

    with pytest.raises(opforge.Error, match=r"(?s)8\.9 or later.*A100, of compute capability 8\.0"):
        require_fp8(torch.device("cuda", 99))
    with pytest.raises(opforge.Error, match="no FP8 products for this device"):
        require_fp8(torch.device("mps"))


def test_mistakes_are_named_and_change_nothing():
    model = torch.nn.Sequential(torch.nn.RMSNorm(16), torch.nn.Linear(16, 16))

    with pytest.raises(opforge.Error, match="no such matmul"):
        opforge.accelerate(model, matmul="int8")
    with pytest.raises(opforge.Error, match="found no linear layer"):
        opforge.accelerate(model, matmul="fp8")
    assert not any("forward" in vars(each) for each in model.modules())


def test_the_manuals_example(capsys):
    exec(blocks("docs/fp8.md", "python")[0], {})

    assert blocks("docs/fp8.md", "text")[0].strip() in capsys.readouterr().out
