"""The user's code wins, whenever it was put there."""

import functools
from types import MethodType

import pytest
import torch
import transformers
from torch.nn import functional as F
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral import modeling_mixtral as mixtral

import opforge
from support.models import batch, operators_of, pair, step, tiny

INPUTS = batch() | {"use_cache": False}


def doubled(original):
    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        result = original(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return wrapper


def double(owner, name="forward"):
    return lambda patch, models: patch.setattr(owner, name, doubled(getattr(owner, name)))


def on_instances(path, change):
    def apply(patch, models):
        for model in models:
            change(model.get_submodule(path))

    return apply


def wrap(module):
    module.forward = doubled(module.forward)


def hook(module):
    module.register_forward_hook(lambda module, args, output: 2 * output)


def new_code(patch, models):
    patch.setattr(llama.rotate_half, "__code__", (lambda x: x.flip(-1)).__code__)


def own_loss(model):
    model.loss_function = lambda logits, **_: Squares.apply(logits)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def reading_logits(patch, models):
    original = llama.LlamaForCausalLM.forward

    @functools.wraps(original)
    def forward(self, *args, **kwargs):
        output = original(self, *args, **kwargs)
        output.loss = output.loss + output.logits.square().mean()
        return output

    patch.setattr(llama.LlamaForCausalLM, "forward", forward)


def borrow(path):
    def change(model):
        first, second = (layer.get_submodule(path) for layer in model.model.layers)
        second.forward = first.forward

    return on_instances("", change)


LAYER = "model.layers.0"
PATCHES = {
    "class of the MLP": double(llama.LlamaMLP),
    "class of the norm": double(llama.LlamaRMSNorm),
    "class of attention": double(llama.LlamaAttention),
    "class of the layer": double(llama.LlamaDecoderLayer),
    "class of the model": reading_logits,
    "class of the activation": double(transformers.activations.SiLUActivation),
    "class of the projections": double(torch.nn.Linear),
    "rotary function": double(llama, "apply_rotary_pos_emb"),
    "helper of the rotary function": double(llama, "rotate_half"),
    "code of that helper": new_code,
    "torch.rsqrt": double(torch, "rsqrt"),
    "silu": double(F, "silu"),
    "linear": double(F, "linear"),
    "cross_entropy": double(F, "cross_entropy"),
    "helper of the loss": double(loss_utils, "fixed_cross_entropy"),
    "loss_function": on_instances("", own_loss),
    "wrapped MLP": on_instances(f"{LAYER}.mlp", wrap),
    "wrapped norm": on_instances(f"{LAYER}.post_attention_layernorm", wrap),
    "wrapped activation": on_instances(f"{LAYER}.mlp.act_fn", wrap),
    "wrapped projection": on_instances(f"{LAYER}.mlp.down_proj", wrap),
    "wrapped head": on_instances("lm_head", wrap),
    "borrowed norm": borrow("post_attention_layernorm"),
    "hooked norm": on_instances(f"{LAYER}.post_attention_layernorm", hook),
    "hooked activation": on_instances(f"{LAYER}.mlp.act_fn", hook),
    "hooked projection": on_instances(f"{LAYER}.mlp.down_proj", hook),
    "hooked head": on_instances("lm_head", hook),
    "activation": on_instances(f"{LAYER}.mlp", lambda m: setattr(m, "act_fn", torch.nn.GELU())),
    "epsilon": on_instances(
        f"{LAYER}.post_attention_layernorm", lambda m: setattr(m, "variance_epsilon", 1.0)
    ),
    "softmax of the router": lambda patch, models: patch.setattr(
        F, "softmax", lambda x, dim: x.sigmoid()
    ),
    "class of the experts": double(mixtral.MixtralExperts),
    "gate of the experts": double(mixtral.MixtralExperts, "_apply_gate"),
    "activation of the experts": on_instances(f"{LAYER}.mlp.experts.act_fn", hook),
    "product of the experts": double(transformers.integrations.moe, "_grouped_linear"),
}


def assert_patched(got, expected, before):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3 * expected["loss"].abs().item())
    assert any(not torch.allclose(expected[k], before[k], rtol=0.02, atol=1e-4) for k in before)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_takes_effect(name, when, monkeypatch):
    family = "mixtral" if "router" in name or "experts" in name else "llama"
    stock, fast = tiny(family), tiny(family)
    before = step(stock, INPUTS)
    if when == "after":
        opforge.accelerate(fast)
        step(fast, INPUTS)
    PATCHES[name](monkeypatch, (stock, fast))
    if when == "before":
        opforge.accelerate(fast)
    assert_patched(step(fast, INPUTS), step(stock, INPUTS), before)


@pytest.mark.parametrize("name", ["class of the norm", "helper of the rotary function", "epsilon"])
def test_a_patch_after_torch_compile_takes_effect(name, monkeypatch):
    stock, fast = pair(num_hidden_layers=1)
    compiled = torch.compile(fast, backend="eager", fullgraph=True)
    before = step(compiled, INPUTS)
    PATCHES[name](monkeypatch, (stock, fast))
    assert_patched(step(compiled, INPUTS), step(stock, INPUTS), before)


def test_the_operators_return_when_a_patch_is_removed(monkeypatch):
    _, fast = pair()
    everything = operators_of(fast)
    for _ in range(20):
        with monkeypatch.context() as patch:
            patch.setattr(llama, "rotate_half", torch.neg)
            assert operators_of(fast) == everything - {"rope"}
        assert operators_of(fast) == everything


def test_a_hook_runs_once():
    _, fast = pair()
    names, seen = ["lm_head", f"{LAYER}.post_attention_layernorm", f"{LAYER}.mlp.down_proj"], []
    for name in names:
        fast.get_submodule(name).register_forward_pre_hook(lambda *_, name=name: seen.append(name))
    fast(**batch()).loss.backward()
    assert sorted(seen) == sorted(names)


def test_a_setting_that_changes_at_every_call_stops_being_proved():
    stock, fast = tiny().model.norm, tiny().model.norm
    report, x = opforge.accelerate(fast), torch.randn(3, 32)
    for count in range(1, 30):
        stock.variance_epsilon = fast.variance_epsilon = count / 10
        torch.testing.assert_close(fast(x), stock(x))
    assert report.left == {"": "its code or settings have changed 16 times"}


def test_a_subclass_that_calls_super_is_followed():
    class Twice(llama.LlamaRMSNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    norm, x = Twice(8), torch.randn(3, 8)
    expected = norm(x)
    assert opforge.accelerate(norm).replaced == {"": ("rms_norm",)}
    torch.testing.assert_close(norm(x), expected)
    torch.testing.assert_close(torch.compile(norm, backend="eager", fullgraph=True)(x), expected)


def test_a_release_that_changes_a_module_leaves_it_with_a_reason(monkeypatch):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)).clamp(max=0.5) * self.up_proj(x))

    monkeypatch.setattr(llama.LlamaMLP, "forward", forward)
    stock, fast = tiny(), tiny()
    report = opforge.accelerate(fast)
    assert report.left[f"{LAYER}.mlp"] == "it computes nothing that the library has an operator for"
    torch.testing.assert_close(fast(**batch()).loss, stock(**batch()).loss)


def test_an_experts_implementation_of_the_users_own_is_kept(monkeypatch):
    def nothing(self, hidden_states, *routing):
        return torch.zeros_like(hidden_states)

    registry = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
    monkeypatch.setitem(registry._global_mapping, "nothing", nothing)
    model = tiny("mixtral")
    report = opforge.accelerate(model)
    model.config._experts_implementation = "nothing"
    assert "grouped_matmul" not in operators_of(model)
    assert "'nothing'" in report.left[f"{LAYER}.mlp.experts"]


def test_a_wrapper_outlives_undo_and_calls_the_models_own_forward():
    model = tiny()
    report, inner, seen = opforge.accelerate(model), model.forward, []
    model.forward = MethodType(lambda self, **kwargs: seen.append(1) or inner(**kwargs), model)
    assert "linear_cross_entropy" in operators_of(model)
    report.undo()
    assert not operators_of(model)
    assert len(seen) == 2
