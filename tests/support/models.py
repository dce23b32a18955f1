"""Tiny random models, loaded as users load them, and a comparison that allows only rounding."""

import copy
import functools
import statistics
import tempfile

import torch
import transformers
from torch.overrides import TorchFunctionMode

import opforge

DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3"]
SPARSE = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"]
VOCABULARY = 97

_OWN = {
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "gemma3_text": {"final_logit_softcapping": 3.0},
    "phi3": {"partial_rotary_factor": 0.5},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "mlp_only_layers": [0],
    },
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 16,
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "v_head_dim": 8,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 8,
    },
}


def loaded(model, **options):
    """The same model from from_pretrained, with vectors that are neither all ones nor all zeros."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if (
            tensor.is_floating_point()
            and tensor.numel() > 1
            and (tensor == tensor.flatten()[0]).all()
        ):
            spread = 0.5 if "norm" in name.lower() else 0.05
            tensor += spread * (2 * torch.rand(tensor.shape, generator=generator) - 1)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, dtype=torch.float32, **options)


def tiny(family="llama", device="cpu", **settings):
    """In training mode."""
    return copy.deepcopy(_tiny(family, tuple(settings.items()))).to(device).train()


@functools.cache
def _tiny(family, settings):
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
        "bos_token_id": 1,
        "eos_token_id": None,
    }
    settings = shape | _OWN.get(family, {}) | dict(settings)
    options = {name: settings.pop(name) for name in list(settings) if "implementation" in name}
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    return loaded(transformers.AutoModelForCausalLM.from_config(config), **options)


def pair(*args, **settings):
    """A stock model and an accelerated copy."""
    stock, fast = tiny(*args, **settings), tiny(*args, **settings)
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


def operators_of(model, **options):
    with opforge.trace() as calls:
        model(**batch() | options)
    return {call.op for call in calls}


def gradients(model):
    named = getattr(model, "_orig_mod", model).named_parameters()
    return {name: each.grad for name, each in named if each.grad is not None}


def step(model, inputs):
    model.zero_grad()
    torch.manual_seed(0)
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | gradients(model)


class _InFloat64(TorchFunctionMode):
    """Models go to float32 for their norms, softmax and loss, which would round a float64 run."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, args), **{k: wide(v) for k, v in (kwargs or {}).items()})


def exactly(compute, stock):
    """What compute(stock) would give without float32's rounding."""
    model = copy.deepcopy(stock).double()
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # The grouped product has no float64.
    torch.set_default_dtype(torch.float64)
    try:
        with _InFloat64():
            return compute(model)
    finally:
        torch.set_default_dtype(torch.float32)


def rounded_otherwise(compute, stock):
    """Further results of the stock model, each with its weights moved by about their last bit."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(7):
        model = copy.deepcopy(stock)
        for weight in model.parameters():
            noise = torch.randint(-1, 2, weight.shape, generator=generator).to(weight.device)
            weight.data *= 1 + noise * torch.finfo(torch.float32).eps
        yield compute(model)


def assert_as_accurate(got, stock, exact, others=()):
    """Each tensor may be off by a few times what the stock model's is.

    The error of a small tensor is a matter of luck, so the whole model's relative error is added.
    Where terms cancel, one run of the stock model may be luckier still, and which run that is
    depends on the processor. So a tensor that fails is judged by the median of the `others`.
    """
    assert got.keys() == stock.keys()

    def error(results, name):
        return (results[name].double() - exact[name]).norm().item()

    sizes = {name: exact[name].norm().item() for name in stock}
    shares = sorted(error(stock, name) / size for name, size in sizes.items() if size)
    typical = max(shares[len(shares) // 2], torch.finfo(torch.float32).eps)
    assert typical < 1e-3, "the float64 run is no measure of the stock model"
    for name, size in sizes.items():
        allowed = 4 * (error(stock, name) + typical * size)
        if not error(got, name) <= allowed and (others := list(others)):
            allowed = 4 * (statistics.median(error(each, name) for each in others) + typical * size)
        assert error(got, name) <= allowed, f"{name} is not close: {error(got, name)} > {allowed}"


def compare(compute, stock, fast):
    """compute gives a dict of tensors from a model."""
    exact = exactly(compute, stock)
    assert_as_accurate(compute(fast), compute(stock), exact, rounded_otherwise(compute, stock))
