"""What the fused decoder cannot serve runs the stock loop, and the report says why."""

import functools

import pytest
import torch
import transformers

import opforge
from support.generation import Rivals
from support.models import tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"use_cache": False}, "use_cache is off"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"attention_mask": torch.ones(3, 11).index_fill(1, torch.tensor(4), 0)}, "padding on"),
        ({"position_ids": torch.arange(100, 111)[None]}, "position_ids"),
        ({"synced_gpus": False, "custom_generate": lambda model, ids, **_: ids}, "custom_generate"),
    ],
)
def test_options(options, reason):
    rivals = Rivals()
    rivals.agree(reason, **options)
    assert reason in str(rivals.report)
    rivals.agree()


def test_assisted_decoding_and_drafting():
    rivals = Rivals()
    rivals.inputs = {"input_ids": rivals.inputs["input_ids"][:1]}
    rivals.agree("assisted decoding", prompt_lookup_num_tokens=2)
    drafter = tiny().eval()
    drafting = opforge.accelerate(drafter)
    rivals.agree("assisted decoding", assistant_model=drafter)
    assert "drafting" in drafting.generation.reason


def test_transformers_still_refuses_what_it_would():
    rivals = Rivals()
    with pytest.raises(ValueError, match="cannot be used with beam search"):
        rivals.generate(rivals.fast, num_beams=2, streamer=transformers.TextStreamer(None))
    with pytest.raises(ValueError, match="not used by the model"):
        rivals.generate(rivals.fast, temprature=2)


def test_caches_that_it_does_not_know():
    class Counting(transformers.DynamicCache):
        pass

    rivals = Rivals()
    rivals.agree("the cache is a Counting", lambda: {"past_key_values": Counting()})
    end = rivals.agree()[:, 12].tolist()

    def short():
        return {"past_key_values": transformers.StaticCache(rivals.stock.config, max_cache_len=15)}

    rivals.agree("too short", short, eos_token_id=end)


@pytest.mark.parametrize("name", ["DynamicCache", "DynamicLayer"])
def test_a_patched_cache(name, monkeypatch):
    cls = getattr(transformers.cache_utils, name)
    update = cls.update
    monkeypatch.setattr(cls, "update", lambda self, k, *a, **kw: update(self, k.round(), *a, **kw))
    Rivals().agree(f"{name}.update")


def test_experts():
    Rivals("mixtral").agree("the model")


@pytest.mark.parametrize("name", ["", "model.layers.1.mlp", "lm_head"])
def test_a_hook_is_called_for_each_token(name):
    rivals, calls = Rivals(), []
    rivals.agree()
    handle = rivals.fast.get_submodule(name).register_forward_hook(lambda *_: calls.append(1))
    rivals.agree("hook")
    assert len(calls) == 12
    handle.remove()
    rivals.agree()


def test_training_mode_and_autocast():
    rivals = Rivals(attention_dropout=0.5)
    rivals.generate(rivals.fast.train())
    rivals.assert_path("dropout")
    with torch.autocast("cpu"):
        rivals.generate(rivals.fast.eval())
    rivals.assert_path("autocast")


def counted(function, calls):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        calls.append(1)
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("name", ["generate", "_sample", "prepare_inputs_for_generation"])
def test_a_patched_class(name, monkeypatch):
    rivals, calls = Rivals(), []
    rivals.agree()
    mixin = transformers.GenerationMixin
    monkeypatch.setattr(mixin, name, counted(getattr(mixin, name), calls))
    rivals.agree(name)
    assert len(calls) == (24 if name.startswith("prepare") else 2)


@pytest.mark.parametrize("name", ["forward", "prepare_inputs_for_generation"])
def test_a_patched_instance(name):
    rivals, calls = Rivals(), []
    setattr(rivals.fast, name, counted(getattr(rivals.fast, name), calls))
    rivals.agree(name)
    assert len(calls) == 12


def test_a_patched_processor_is_called(monkeypatch):
    rivals = Rivals()
    processor = transformers.RepetitionPenaltyLogitsProcessor
    monkeypatch.setattr(processor, "__call__", lambda self, ids, scores: -scores)
    rivals.agree(repetition_penalty=1.2)


def test_a_generate_that_was_replaced_stays():
    model = tiny().eval()
    model.generate = theirs = functools.partial(model.generate, max_new_tokens=1)
    report = opforge.accelerate(model)
    assert "replaced generate" in report.generation.reason
    report.undo()
    assert model.generate is theirs


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "sample"), ("llama", "rope_cache"), ("gemma3_text", "rms_norm")]
)
def test_skip(family, name):
    with opforge.trace() as calls:
        Rivals(family, accelerate={"skip": name}).agree(f"skip names {name}")
    assert name not in {call.op for call in calls}


@pytest.mark.parametrize("name", ["decode_attention", "sample"])
def test_an_operator_that_would_run_its_reference(name, device):
    rivals = Rivals("llama", device)
    rivals.agree()
    with opforge.policy(per_op={name: ["reference"]}):
        rivals.agree(f"{name} would run its reference on {device}")
    rivals.agree()


def test_rotary_tables_that_change_with_the_length():
    model = tiny(max_position_embeddings=16)
    model.config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    rivals = Rivals()
    rivals.stock, rivals.fast = (type(model)(model.config).eval() for _ in range(2))
    for each in rivals:
        each.load_state_dict(model.state_dict())
    rivals.report = opforge.accelerate(rivals.fast)
    rivals.agree(max_new_tokens=5)
    rivals.agree("rotary tables past", max_new_tokens=12)
