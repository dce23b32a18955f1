"""Tiny random models of each family that accelerate knows."""

import copy

import torch
import transformers

import opforge

DENSE = ["llama", "mistral", "qwen2", "qwen3"]
SPARSE = ["qwen3_moe", "mixtral"]
VOCABULARY = 97

_OWN = {
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "mlp_only_layers": [0],
    },
    "mixtral": {"num_local_experts": 4},
}


def tiny(family="llama", device="cpu", **settings):
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(family, **shape | _OWN.get(family, {}) | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # Weights of one would hide a norm that used the wrong ones.
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model.to(device)


def pair(*args, **settings):
    """A stock model and an accelerated copy."""
    stock = tiny(*args, **settings)
    fast = copy.deepcopy(stock)
    opforge.accelerate(fast)
    return stock, fast


def batch(device="cpu", seed=0):
    """With left padding and ignored labels."""
    ids = torch.randint(1, VOCABULARY, (3, 11), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    labels = ids.clone()
    labels[1, :4] = labels[2, 7:] = -100
    named = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {name: tensor.to(device) for name, tensor in named.items()}
