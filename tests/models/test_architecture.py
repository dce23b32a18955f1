"""What the fused decoder is told about a model, checked by computing the model from it alone."""

import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.testing import assert_close
from transformers.models.llama import modeling_llama as llama

import opforge
from opforge import ops
from opforge.models.generation.recognition import Recogniser
from support.models import batch, loaded, tiny

IDS = batch()["input_ids"]


def logits_from(model, ids):
    def norm(x, n):
        return x if n is None else ops.rms_norm(x, n.weight, n.eps, n.offset, n.round_first)

    def linear(x, part):
        return F.linear(x, part.weight, part.bias)

    def capped(x, cap):
        return x if cap is None else cap * torch.tanh(x / cap)

    def attend(x, a):
        q, k, v = (linear(x, p).unflatten(-1, (-1, a.head_size)) for p in (a.q, a.k, a.v))
        q, k = norm(q, a.q_norm), norm(k, a.k_norm)
        if a.tables is not None:
            q, k = ops.rope(q, k, *tables[a.tables], a.interleaved, 2, partial=True)
        k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
        scores = capped(torch.einsum("bshd,bthd->bhst", q, k) * a.scale, a.soft_cap)
        scores = scores.masked_fill((behind < 0) | (behind >= (a.window or length)), -torch.inf)
        return linear(torch.einsum("bhst,bthd->bshd", scores.softmax(-1), v).flatten(2), a.o)

    length = ids.shape[1]
    tables, behind = model.rotary(length), torch.arange(length)[:, None] - torch.arange(length)
    x = model.embedding[ids] * (1 if model.embedding_scale is None else model.embedding_scale)
    for layer in model.layers:
        x = x + norm(
            attend(norm(x, layer.before_attention), layer.attention), layer.after_attention
        )
        gate, up = (linear(norm(x, layer.before_mlp), part) for part in (layer.gate, layer.up))
        form = {"gelu": "none", "gelu_tanh": "tanh"}.get(layer.activation)
        gated = F.gelu(gate, approximate=form) if form else F.silu(gate)
        x = x + norm(linear(gated * up, layer.down), layer.after_mlp)
    return capped(linear(norm(x, model.norm), model.head), model.soft_cap)


def assert_described(recogniser, model):
    described = recogniser.describe(model)
    assert not isinstance(described, str), described
    with torch.no_grad():
        assert_close(logits_from(described, IDS), model(IDS).logits, rtol=1e-4, atol=1e-4)
    return described


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ("mistral", "qwen2", "qwen3", "phi3", "glm4")),
        ("helium", {"head_dim": 8}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        ("gemma2", {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
        ("gemma3_text", {"sliding_window": 4, "sliding_window_pattern": 2}),
        ("smollm3", {"no_rope_layer_interval": 2}),
    ],
)
def test_the_description_is_the_model(family, settings):
    model = tiny(family, **settings).eval()
    opforge.accelerate(model)
    assert_described(Recogniser(), model)


def test_the_text_of_gemma_3_with_its_vision_tower():
    text = tiny("gemma3_text", sliding_window=4, sliding_window_pattern=2).config
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.to_dict() | {"final_logit_softcapping": None},
        vision_config=vision | {"num_hidden_layers": 1},
        image_token_index=0,
    )
    assert_described(Recogniser(), loaded(transformers.Gemma3ForConditionalGeneration(config)))


def test_it_follows_weights_and_settings_that_change():
    model, recogniser = tiny("phi3").eval(), Recogniser()
    assert_described(recogniser, model)
    layer = model.model.layers[1]
    layer.mlp.gate_up_proj.weight = torch.nn.Parameter(layer.mlp.gate_up_proj.weight * 2)
    layer.self_attn.qkv_proj.weight.data = layer.self_attn.qkv_proj.weight.data * 0.5
    assert_described(recogniser, model)
    layer.self_attn.scaling, layer.input_layernorm.variance_epsilon = 1.0, 0.5
    model.model.layers[0].mlp.activation_fn = torch.nn.GELU()
    model.enable_input_require_grads()
    model(IDS, output_hidden_states=True)  # Both leave transformers' idle hooks behind.
    assert_described(recogniser, model)


def test_tables_stop_where_the_model_would_change_them():
    model = tiny(max_position_embeddings=16).eval()
    model.config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    model.model.rotary_emb = llama.LlamaRotaryEmbedding(model.config)
    described = assert_described(Recogniser(), model)
    assert described.max_positions == 15
    assert_close(described.rotary(64)[0][0][:11], described.rotary(11)[0][0])


def hook(model, patch):
    return model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda *_: None)


def borrow(model, patch):
    opforge.accelerate(model)
    model.model.layers[1].mlp.forward = model.model.layers[0].mlp.forward


def own_call(model, patch):
    patch.setattr(llama.LlamaMLP, "__call__", lambda self, x: x)


def steer(model, patch):
    original = llama.LlamaMLP.forward
    patch.setattr(llama.LlamaMLP, "forward", lambda self, x: original(self, x) + 1)


def own_attention(model, patch):
    registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    patch.setitem(registry._global_mapping, "sdpa", lambda *args, **kwargs: None)


def own_tables(model, patch):
    patch.setattr(llama.LlamaRotaryEmbedding, "forward", lambda *args, **kwargs: None)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (hook, "has a module, Linear, with hooks"),
        (borrow, "another forward"),
        (own_call, "another forward"),
        (steer, "differs from a dense decoder in its MLP"),
        (own_attention, "not transformers' own"),
        (own_tables, "not transformers' own"),
        (lambda _, patch: patch.setattr(llama, "rotate_half", lambda x: -x), "in its heads"),
        (lambda _, patch: patch.setattr(llama, "create_causal_mask", lambda **_: None), "its mask"),
        (lambda model, _: setattr(model.config, "is_causal", False), "its mask"),
        (lambda model, _: setattr(model.model.layers[1].self_attn, "layer_idx", 0), "the cache"),
        (lambda model, _: model.lm_head.bfloat16(), "differ in dtype"),
        (lambda model, _: model.double(), "float64"),
    ],
)
def test_a_change_that_the_decoder_cannot_follow_is_a_reason(change, reason, monkeypatch):
    model, recogniser = tiny().eval(), Recogniser()
    assert_described(recogniser, model)
    change(model, monkeypatch)
    assert reason in recogniser.describe(model)


@pytest.mark.parametrize("family", ["mixtral", "olmo2", "granite", "cohere"])
def test_other_layers_are_a_reason(family):
    assert Recogniser().describe(tiny(family).eval()).startswith("the model ")
