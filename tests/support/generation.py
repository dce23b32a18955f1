"""A stock model beside an accelerated one, and a check that they generate the same."""

import torch
from torch.testing import assert_close

import opforge
from support.models import batch, tiny

FUSED = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3"]


class Rivals:
    def __init__(self, family="llama", device="cpu", accelerate=None, **settings):
        self.stock, self.fast = (tiny(family, device, **settings).eval() for _ in range(2))
        self.report = opforge.accelerate(self.fast, **accelerate or {})
        self.inputs = prompts(device)

    def __iter__(self):
        return iter((self.stock, self.fast))

    def generate(self, model, **options):
        return model.generate(**self.inputs | {"max_new_tokens": 12} | options)

    def agree(self, stock_because=None, fresh=dict, **options):
        """fresh gives options that each model needs its own of."""
        expected, got = (self.generate(model, **options | fresh()) for model in self)
        self.assert_path(stock_because)
        assert_same(got, expected)
        return got

    def assert_path(self, stock_because=None):
        generation = self.report.generation
        if stock_because is None:
            assert (generation.path, generation.reason) == ("fused", None)
        else:
            assert generation.path == "stock"
            assert stock_because in generation.reason


def prompts(device="cpu", seed=0):
    """Three, of which the second is padded."""
    return {name: batch(device, seed)[name] for name in ("input_ids", "attention_mask")}


def cache_of(output):
    return output[next(name for name in ("cache", "past_key_values") if name in output.keys())]  # noqa: SIM118


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert_close(got, expected)
        return
    assert got.keys() == expected.keys()
    assert_close(got.sequences, expected.sequences)
    for name in {"scores", "logits"} & expected.keys():
        assert_close(got[name], expected[name], rtol=2e-4, atol=2e-4)
    assert_same_cache(cache_of(got), cache_of(expected))


def assert_same_cache(got, expected):
    assert type(got) is type(expected)
    for ours, theirs in zip(got.layers, expected.layers, strict=True):
        assert type(ours) is type(theirs)
        assert int(ours.get_seq_length()) == int(theirs.get_seq_length())
        assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), rtol=2e-4, atol=2e-4)


def forced_logits(model, ids, start=1):
    """The logits [tokens, vocabulary] that generate computes when it is held to these tokens."""
    output = model.generate(
        ids[None, :start],
        attention_mask=torch.ones_like(ids[None, :start]),
        max_length=len(ids),
        do_sample=False,
        eos_token_id=None,
        prefix_allowed_tokens_fn=lambda _, so_far: [ids[len(so_far)].item()],
        return_dict_in_generate=True,
        output_logits=True,
    )
    assert torch.equal(output.sequences[0], ids)
    return torch.cat(output.logits)
