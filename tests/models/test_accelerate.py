import copy
import inspect
import io
from types import MethodType

import pytest
import torch
import transformers
from torch.testing import assert_close

import opforge
from support.docs import blocks
from support.models import DENSE, SPARSE, batch, operators_of, pair, tiny


def assert_same(got, expected):
    assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", DENSE + SPARSE)
def test_generation_with_padding_gives_the_same_tokens(family, device):
    inputs = batch(device)
    del inputs["labels"]
    with opforge.trace() as calls:
        expected, got = (
            model.eval().generate(**inputs, max_new_tokens=6, do_sample=False)
            for model in pair(family, device)
        )
    assert torch.equal(got, expected)
    rotations = [call.op for call in calls if call.op in ("rope", "rope_cache")]
    assert len(rotations) == 2 * 6
    assert ("rope_cache" in rotations) == (family in DENSE)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"cache_implementation": "static"}, {"output_router_logits": False}],
)
def test_other_ways_to_generate(options):
    ids = batch()["input_ids"]
    models = pair("mixtral")
    expected, got = (model.eval().generate(ids, max_new_tokens=4, **options) for model in models)
    assert torch.equal(got, expected)


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3_moe"])
def test_attention_functions_get_the_same_options(family, monkeypatch):
    registry, seen = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, []
    sdpa = registry["sdpa"]

    def spy(*args, **kwargs):
        seen.append({name: repr(value) for name, value in kwargs.items()})
        return sdpa(*args, **kwargs)

    monkeypatch.setitem(registry._global_mapping, "sdpa", spy)
    for model in pair(family, attention_dropout=0.1):
        model(**batch())
    assert len(seen) == 4
    assert seen[2:] == seen[:2]


def test_evaluation_keeps_every_output():
    options = {"output_hidden_states": True, "output_attentions": True, "use_cache": False}
    expected, got = (m.eval()(**batch(), **options) for m in pair(attn_implementation="eager"))
    assert list(got) == ["loss", "logits", "hidden_states", "attentions"]
    assert_same(dict(got), dict(expected))


def test_only_this_instance_changes_and_undo_restores_it():
    model, other = tiny(), tiny()
    before = [dict(vars(module)) for module in model.modules()]
    weights = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}

    report = opforge.accelerate(model)
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == weights
    assert operators_of(model)
    assert not operators_of(other)

    report.undo()
    report.undo()
    assert not operators_of(model)
    assert [vars(module).keys() for module in model.modules()] == [each.keys() for each in before]


def test_a_second_call_changes_nothing_and_a_stale_undo_spares_a_later_call():
    model = tiny()
    first, second = opforge.accelerate(model), opforge.accelerate(model)
    assert set(second.left.values()) == {"it is accelerated already"}
    second.undo()
    first.undo()
    opforge.accelerate(model)
    first.undo()
    assert operators_of(model)


def test_float32_norms_in_a_bfloat16_model():
    results = []
    for model in pair():
        norm = model.bfloat16().model.norm.float()
        results.append(norm(torch.linspace(-1, 2, 32).bfloat16()))
    assert_close(*results, rtol=1e-2, atol=1e-2)


def test_a_model_inside_another_module_is_found():
    wrapper = torch.nn.ModuleDict({"encoder": tiny().model})
    assert "encoder.norm" in opforge.accelerate(wrapper).replaced


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_save_pretrained_gives_a_stock_model(family, tmp_path):
    stock, fast = pair(family)
    fast.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert not operators_of(loaded)


def test_copies_are_accelerated_and_use_their_own_weights():
    stock, fast = pair()
    file = io.BytesIO()
    torch.save(fast, file)
    copies = copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for parameter in fast.parameters():
        parameter.detach().zero_()
    for model in copies:
        assert "add_rms_norm" in operators_of(model)
        assert_same(model(**batch()).loss, stock(**batch()).loss)


def test_a_report_copied_with_its_model_undoes_only_the_copy():
    model = tiny()
    twin, report = copy.deepcopy((model, opforge.accelerate(model)))
    report.undo()
    assert not operators_of(twin)
    assert operators_of(model)


def test_the_forward_can_be_wrapped_and_unwrapped_as_mixed_precision_does_it():
    model = tiny()
    expected, report = model(**batch()).loss, opforge.accelerate(model)
    model.forward = MethodType(torch.no_grad()(model.forward.__func__), model)
    assert next(iter(inspect.signature(model.forward).parameters)) == "input_ids"

    twin = copy.deepcopy(model)
    model.lm_head.weight.detach().zero_()
    assert "linear_cross_entropy" in operators_of(twin)
    assert_same(twin(**batch()).loss, expected)

    model.forward = MethodType(model.forward.__wrapped__, model)
    report.undo()
    assert "forward" not in vars(model)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_every_forward_keeps_its_signature(family):
    for stock, fast in zip(*(model.modules() for model in pair(family)), strict=True):
        assert inspect.signature(fast.forward) == inspect.signature(stock.forward)


@pytest.mark.filterwarnings("error")
def test_we_cause_no_warning(caplog):
    _, fast = pair()
    fast(**batch()).loss.backward()
    fast.eval().generate(batch()["input_ids"], max_new_tokens=2, do_sample=False)
    assert not [record for record in caplog.records if record.name == "opforge"]


def test_a_model_with_nothing_to_replace_is_refused():
    with pytest.raises(opforge.Error, match="cannot accelerate Sequential: no part of it matches"):
        opforge.accelerate(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()))
    with pytest.raises(opforge.Error, match="cannot accelerate str"):
        opforge.accelerate("llama")


@pytest.mark.parametrize(
    ("skipped", "gone"),
    [("rope", set()), ("rms_norm", {"add_rms_norm"}), ("moe_topk", set()), ("add_rms_norm", set())],
)
def test_a_skipped_operator_never_runs(skipped, gone):
    model, (_, whole) = tiny("mixtral"), pair("mixtral")
    report = opforge.accelerate(model, skip=skipped)
    assert operators_of(model) == operators_of(whole) - {skipped} - gone
    assert set(report.left.values()) == {f"skip names {skipped}"}


def test_a_misspelt_skip_is_refused_before_anything_changes():
    model = tiny()
    with pytest.raises(opforge.Error, match="did you mean 'swiglu'"):
        opforge.accelerate(model, skip="swiglo")
    assert not operators_of(model)


def test_the_manuals_example(capsys):
    exec(blocks("docs/accelerate.md", "python")[0], {})
    assert capsys.readouterr().out == blocks("docs/accelerate.md", "text")[0]
    for example in blocks("docs/accelerate.md", "python")[1:]:
        exec(example, {})
