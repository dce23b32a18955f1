import pytest
import torch
from torch.distributions import Categorical
from torch.testing import assert_close

import opforge
from support.docs import blocks
from support.models import batch, compare, gradients, pair, tiny

BOTH = {"with_entropy": True, "with_accuracy": True}


def from_logits(model, labels, temperature=1.0, **inputs):
    logits, target = model(**inputs).logits[:, :-1].float() / temperature, labels[:, 1:]
    chances, kept = Categorical(logits=logits), target != -100
    picked = chances.log_prob(target.clamp(min=0))
    return picked.where(kept, 0), chances.entropy().where(kept, 0), logits.argmax(2) == target


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granite"])
def test_scores_and_their_gradients_are_those_of_the_models_own_logits(family, device):
    stock, fast = pair(family, device, logits_scaling=3.0)
    inputs = batch(device) | {"temperature": 0.7}

    def train(model):
        scores = opforge.log_probs(model, **inputs, **BOTH) if model is fast else None
        picked, entropy = (scores or from_logits(model, **inputs))[:2]
        (picked.sum(1).exp2().sum() + picked[0].sum() - entropy.square().sum()).backward()
        return {"log_probs": picked.detach(), "entropy": entropy.detach()} | gradients(model)

    with opforge.trace() as calls:
        compare(train, stock, fast)
    assert {"linear_log_probs", "linear_log_probs_backward"} <= {call.op for call in calls}


def test_labels_may_be_shifted_already_or_cover_only_the_end():
    stock, fast = pair()
    inputs = batch()
    expected = from_logits(stock.eval(), **inputs)[0]
    labels, ids = inputs.pop("labels"), inputs["input_ids"]
    shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)

    got = opforge.log_probs(fast.eval(), shift_labels=shifted, **inputs)
    assert_close(got.log_probs[:, :-1], expected)
    assert got[1:] == (None, None, None)
    assert_close(opforge.log_probs(fast, labels=labels[:, -4:], **inputs)[0], expected[:, -3:])
    with pytest.raises(opforge.Error, match="labels do not match"):
        opforge.log_probs(fast, labels=labels, input_ids=ids[:, :5])
    with pytest.raises(opforge.Error, match="nothing to score"):
        opforge.log_probs(fast, **inputs)


def test_a_batch_with_no_label_has_zero_gradients():
    fast, inputs = pair()[1], batch()
    inputs["labels"].fill_(-100)
    opforge.log_probs(fast, reduction="sum", **inputs).log_probs.backward()
    assert not any(each.grad.any() for each in fast.parameters())


def test_a_head_that_is_not_ours_is_scored_from_its_logits_with_a_warning():
    hooked = pair()[1]
    hooked.lm_head.register_forward_hook(lambda module, args, logits: logits * 2)
    inputs = batch()
    for model in (tiny(), hooked):
        inputs["labels"][0, 1:] = model(**inputs | {"labels": None}).logits.argmax(2)[0, :-1]
        with pytest.warns(UserWarning, match="had to make the full logits"):
            got = opforge.log_probs(model, **inputs, **BOTH)
        assert_close(got[:3], from_logits(model, **inputs))
        assert got.correct[0].all()


def test_a_compiled_model_is_scored_in_one_graph():
    stock, fast = pair(num_hidden_layers=1)
    with opforge.trace() as calls:
        got = opforge.log_probs(torch.compile(fast, fullgraph=True, backend="eager"), **batch())
    assert_close(got.log_probs, from_logits(stock, **batch())[0])
    assert "linear_log_probs" in {call.op for call in calls}


@pytest.mark.slow
def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    with opforge.trace() as calls:
        for example in blocks("docs/training.md", "python"):
            exec(example, names)
    assert {"linear_cross_entropy", "linear_log_probs_backward"} <= {call.op for call in calls}
    assert "mean_token_accuracy" in names["trainer"].state.log_history[-1]
