"""Builds each family of transformers tiny, and runs it with and without accelerate.

`python -m support.families`, from tests/, writes the table in docs/families.md.
"""

import contextlib
import copy
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import opforge
from support import REPOSITORY
from support.models import VOCABULARY, assert_as_accurate, exactly, loaded, rounded_otherwise, step

VISION_LANGUAGE = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "llava", "mistral3"]
CLASSES = dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) | {
    family: MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[family] for family in VISION_LANGUAGE
}
PAGE = REPOSITORY / "docs/families.md"
MAX_PARAMETERS = 30_000_000

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim "
    "out_hidden_size lru_width embedding_dim",
    48: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mlp_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size mamba_d_head mamba_head_dim",
    16: "head_dim global_head_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim "
    "v_head_dim linear_key_head_dim linear_value_head_dim rotary_dim attention_head_dim "
    "hidden_size_per_layer_input query_pre_attn_scalar swa_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_d_state state_size "
    "ssm_state_size mamba_chunk_size chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "decoder_attention_heads encoder_attention_heads linear_num_value_heads mamba_n_heads "
    "mamba_num_heads num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts n_group linear_num_key_heads",
    1: "topk_group first_k_dense_replace depth n_groups",
    0: "pad_token_id num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = ("head_dim", "num_key_value_heads", "n_group", "topk_group", "num_experts_per_tok")
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_OWN = {
    "gemma2": {"final_logit_softcapping": 2.0},
    "phi3": {"partial_rotary_factor": 0.5},
    "granite": {"logits_scaling": 3.0, "residual_multiplier": 0.5},
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 32},
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "bailing_hybrid": {"layer_group_size": 2, "n_group": 1},
    "deepseek_v2": {"topk_method": "greedy"},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 2},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
    "kolibri1_1": {"index_num_heads": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "phimoe": {"router_jitter_noise": 0.0},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "num_key_value_heads": 4},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "reformer": {"axial_pos_embds": False},
    "qwen2_vl_text": {"rope_parameters": _SECTIONS},
    "qwen2_5_vl_text": {"rope_parameters": _SECTIONS},
}


class CannotBuild(Exception):
    """The stock model does not run at this size."""


def _small_config(cls):
    default = cls()
    settings = {}
    for name, value in default.to_dict().items():
        if isinstance(inner := vars(default).get(name), transformers.PreTrainedConfig):
            settings[name] = _small_config(type(inner))
        elif name in _SMALL and (type(value) is int or (value is None and name in _NEEDED)):
            settings[name] = _SMALL[name]
        elif "vocab_size" in name and type(value) is int:
            settings[name] = VOCABULARY
        elif name in ("bos_token_id", "eos_token_id") and value is not None:
            settings[name] = 1
        elif name == "is_decoder":
            settings[name] = True
        elif "drop" in name and type(value) is float:
            settings[name] = 0.0
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    return cls(**settings | copy.deepcopy(_OWN.get(cls.model_type, {})))


def _inputs():
    ids = torch.randint(2, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    labels[0, :3] = -100
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def _results(model):
    with torch.no_grad():
        logits = model.eval()(**_inputs()).logits
    return {"logits": logits} | step(model.train(), _inputs())


def _stock(family):
    """The model, its results, those in float64, and those with other rounding."""
    try:
        cls = getattr(transformers, CLASSES[family])
        config = _small_config(cls.config_class)
        with torch.device("meta"):
            if cls(copy.deepcopy(config)).num_parameters() > MAX_PARAMETERS:
                raise ValueError("it stays large")
        torch.manual_seed(0)
        model = loaded(cls(config))
        # Copied now, since some models keep tensors of a step that cannot be copied.
        others = rounded_otherwise(_results, copy.deepcopy(model))
        exact, results = exactly(_results, model), _results(model)
        assert_as_accurate(results, results, exact)
    except Exception as error:
        raise CannotBuild(f"{type(error).__name__}: {error}") from error
    return model, results, exact, others


def check(family):
    """Compare logits, loss and gradients, and give the operators that ran."""
    with warnings.catch_warnings(record=True) as theirs:
        warnings.simplefilter("always")
        model, expected, exact, others = _stock(family)
    try:
        report = opforge.accelerate(model)
    except opforge.Error:
        return []
    with opforge.trace() as calls, warnings.catch_warnings(record=True) as ours:
        warnings.simplefilter("always")
        assert_as_accurate(_results(model), expected, exact, others)
    assert {str(each.message) for each in ours} <= {str(each.message) for each in theirs}
    assert not {call.op for call in calls if call.impl == "reference.torch"}
    ran = {call.op for call in calls if not call.op.endswith("_backward")}
    used = {name: each for name, each in report.replaced.items() if name not in report.bypassed}
    assert ran >= {operator for each in used.values() for operator in each} - {"rms_norm"}
    return sorted(ran - {"moe_permute", "moe_unpermute"})


def published():
    """The operators of each family, as the manual's table has them."""
    rows = [line.split("|")[1:3] for line in PAGE.read_text().splitlines() if line[:3] == "| `"]
    return {name: sorted(_names(used)) for used, families in rows for name in _names(families)}


def _names(cell):
    return cell.split("`")[1::2]


def _write_table():
    groups = {}
    for family in sorted(CLASSES):
        with contextlib.suppress(CannotBuild):
            groups.setdefault(tuple(check(family)), []).append(family)
    rows = [
        "| " + " | ".join(", ".join(f"`{name}`" for name in cell) for cell in row) + " |\n"
        for row in sorted(groups.items(), key=lambda row: (-len(row[0]), -len(row[1])))
        if row[0]
    ]
    text = PAGE.read_text()
    PAGE.write_text(text[: text.index("|---|---|\n")] + "|---|---|\n" + "".join(rows))


if __name__ == "__main__":
    _write_table()
