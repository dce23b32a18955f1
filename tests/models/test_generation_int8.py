"""weights="int8" decodes from copies that follow the originals."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import opforge
from support.generation import Rivals, forced_logits
from support.models import tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

INT8 = {"weights": "int8"}


def linears(model):
    return [each for each in model.modules() if isinstance(each, torch.nn.Linear)]


def rounded(model):
    """A copy whose linear weights are those that 8 bits can hold."""
    twin = copy.deepcopy(model)
    for linear in linears(twin):
        scale = linear.weight.abs().amax(1, keepdim=True) / 127
        linear.weight = torch.nn.Parameter((linear.weight / scale).round().nan_to_num() * scale)
    return twin


def assert_decodes_from_rounded_weights(rivals):
    """The prompt, of one token, still runs in full precision."""
    ids = torch.arange(5, 12, device=rivals.stock.device)
    got = forced_logits(rivals.fast, ids)
    rivals.assert_path()
    cache = transformers.DynamicCache(config=rivals.stock.config)
    first = rivals.stock(ids[None, :1], past_key_values=cache).logits[0]
    rest = rounded(rivals.stock)(ids[None, 1:-1], past_key_values=cache).logits[0]
    assert_close(got, torch.cat([first, rest]), rtol=3e-4, atol=3e-4)


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "phi3"])
def test_every_product_uses_8_bits_and_the_originals_stay(family, device):
    rivals = Rivals(family, device, accelerate=INT8)
    assert_decodes_from_rounded_weights(rivals)
    assert_close(rivals.fast.state_dict(), rivals.stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight.data[3, 5].add_(0.1),
        lambda weight: weight.data[2].zero_(),
        lambda weight: weight.data.copy_(weight.roll(2, 1)),
        lambda weight: setattr(weight, "data", -weight.data),
    ],
)
def test_an_edit_reaches_the_copies(edit, device):
    rivals = Rivals("llama", device, accelerate=INT8)
    assert_decodes_from_rounded_weights(rivals)
    for model in rivals:
        edit(model.lm_head.weight)
        edit(model.model.layers[0].self_attn.v_proj.weight)
    assert_decodes_from_rounded_weights(rivals)


def test_the_report_gives_the_memory_and_copies_are_made_once(device):
    rivals = Rivals("llama", device, accelerate=INT8)
    promised = rivals.report.extra_bytes
    assert promised == sum(
        each.weight.numel() + 8 * len(each.weight) for each in linears(rivals.fast)
    )
    assert "int8 weights for generate take" in str(rivals.report)
    held = []
    for _ in range(2):
        rivals.generate(rivals.fast)
        held.append(list(rivals.fast.generate.engine._copies._copies))
    assert all(first is second for first, second in zip(*held, strict=True))
    assert rivals.fast.generate.engine._copies.held_bytes == promised
    rivals.report.undo()
    assert rivals.report.extra_bytes == Rivals().report.extra_bytes == 0


def test_it_can_be_asked_for_later_and_undone_alone():
    rivals = Rivals()
    first, rivals.report = rivals.report, opforge.accelerate(rivals.fast, **INT8)
    assert_decodes_from_rounded_weights(rivals)
    rivals.report.undo()
    rivals.report = first
    rivals.agree(return_dict_in_generate=True, output_logits=True)


def test_a_call_that_does_not_use_them_says_so_once(caplog):
    rivals = Rivals(accelerate=INT8)
    for _ in range(2):
        rivals.agree("beam search", num_beams=2)
    assert caplog.text.count("does not use int8 weights: beam search") == 1


def test_bad_requests_change_nothing():
    model = tiny()
    with pytest.raises(opforge.Error, match="no such weights"):
        opforge.accelerate(model, weights="int4")
    with pytest.raises(opforge.Error, match="LlamaModel has no generate method"):
        opforge.accelerate(model.model, **INT8)
    assert not any("forward" in vars(module) for module in model.modules())


TEXT = """\
The harbour at the mouth of the river was built in the last years of the eighteenth century, \
when the town still lived on wool and salted fish. At low tide the boats lay on their sides in \
the mud, and the children walked out between them to look for crabs. A railway arrived sixty \
years later. It brought coal and visitors, and it carried away most of the young people, who \
found better wages in the cities to the north.

Bread needs only flour, water, salt and time. Yeast feeds on the sugars in the dough and gives \
off carbon dioxide, which is trapped by a net of proteins called gluten. A cold kitchen slows \
this down, but the loaf tastes better for it. Bake it in a very hot oven, and let it cool before \
you cut it, because the inside goes on cooking for a while.

"Did you lock the door?" she asked, when they were already on the motorway. He said that he had, \
and then he was quiet for several miles. They turned round at the next junction. The door was \
locked, of course, but the cat was sitting on the kitchen table, eating the sandwiches that they \
had meant to take with them.

A binary search finds a value in a sorted list by looking at the middle element. If that element \
is too large, the search goes on in the lower half, and otherwise in the upper half. Each step \
halves what is left, so a list of a million items needs about twenty comparisons. The most \
common mistake is to be off by one at either end, which is why the empty list should be the \
first thing you test.

The Moon always turns the same face towards the Earth, because it spins once in the time that it \
takes to go round us. Its gravity raises the tides, and the friction of those tides is slowly \
making our days longer. In return the Moon drifts away by a few centimetres every year, a \
distance that astronomers measure by bouncing laser light off mirrors left on its surface.
"""


@pytest.mark.slow
def test_smollm2s_perplexity_rises_by_under_one_percent():
    name = "HuggingFaceTB/SmolLM2-135M"
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        stock = model(ids[None], labels=ids[None]).loss.exp().item()
    report = opforge.accelerate(model, **INT8)
    ours = torch.nn.functional.cross_entropy(forced_logits(model, ids), ids[1:]).exp().item()
    print(f"{len(ids)} tokens: {stock:.4f} in float32, {ours:.4f} in int8")
    assert report.generation.path == "fused"
    assert ours != pytest.approx(stock, rel=1e-5), "the weights were not rounded"
    assert ours < 1.01 * stock
