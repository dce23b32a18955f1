"""What the report lists runs, and an output without logits says so."""

import pickle
import warnings

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

import opforge
from support.models import batch, operators_of, pair, tiny

NORM = "model.layers.0.input_layernorm"
swaps_kernels = pytest.mark.skipif(
    not hasattr(transformers.PreTrainedModel, "reset_kernels"),
    reason="this transformers swaps kernels only when asked, with an older kernels package",
)


def listed(report):
    return {operator for used in report.replaced.values() for operator in used}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval().train(),
        lambda model: model.to(torch.bfloat16),
        lambda model: model.to(torch.float64).to(torch.float32),
        pytest.param(lambda model: model.reset_kernels(), marks=swaps_kernels),
        pytest.param(lambda model: hub_kernels.kernelize(model), marks=swaps_kernels),
    ],
)
def test_what_is_listed_runs(change):
    model = tiny().eval()
    report = opforge.accelerate(model)
    promised = listed(report)
    change(model.train())
    assert operators_of(model) == promised == listed(report)
    assert len(promised) == 5
    assert not report.left and not report.bypassed


def test_a_float64_model_is_reported_as_left():
    model = tiny()
    report = opforge.accelerate(model)
    assert not operators_of(model.double())
    assert not report.replaced
    assert "float64" in report.left[NORM]


def test_the_report_follows_what_is_changed_later():
    model = tiny()
    report = opforge.accelerate(model)
    first, second = model.model.layers
    first.mlp.forward = lambda x: x
    first.post_attention_layernorm.register_forward_hook(lambda *_: None)
    second.mlp.act_fn = torch.nn.ReLU()
    second.self_attn.forward = torch.no_grad()(second.self_attn.forward)

    assert report.replaced["model.layers.1.self_attn"] == ("rope",)
    assert report.left == {
        "model.layers.0": "it calls post_attention_layernorm, which has hooks, "
        "or something else has replaced its forward",
        "model.layers.0.mlp": "something else has replaced its forward",
        "model.layers.1.mlp": "it calls act_fn, which does more than compute its result",
    }
    assert "left       1 LlamaMLP: something else has replaced its forward" in str(report)


def test_a_part_that_the_caller_goes_round_is_reported_afterwards():
    model = tiny()
    report = opforge.accelerate(model)
    assert "bypassed" not in str(report)
    model.model(batch()["input_ids"])
    assert report.bypassed == {"": "it has not been called"}
    model(batch()["input_ids"])
    assert "bypassed   1 LlamaForCausalLM: it has not been called with labels" in str(report)
    model(**batch())
    assert not report.bypassed


class Repository:
    """As the kernels package has one for each layer on the Hub."""

    layer_name = "HubNorm"

    def load(self):
        return HubNorm


class HubNorm(torch.nn.Module):
    def forward(self, hidden_states):
        return hidden_states


@pytest.fixture
def swapping_model(monkeypatch):
    """Makes transformers swap HubNorm into a model on the CPU, as it does others on a GPU."""
    import kernels

    model = tiny()
    mapping = hub_kernels.get_kernel_mapping_transformers()
    monkeypatch.setitem(mapping, "RMSNorm", {"cpu": {kernels.Mode.FALLBACK: Repository()}})
    with kernels.use_kernel_mapping({}):
        yield model


def hub_norms(model):
    return sum(getattr(m.forward, "__func__", None) is HubNorm.forward for m in model.modules())


@swaps_kernels
def test_transformers_default_kernels_give_way_until_undo(swapping_model):
    model, expected = swapping_model, swapping_model(**batch()).loss
    model.set_use_kernels(True)
    assert hub_norms(model) == 5

    report = opforge.accelerate(model)
    for mode in (True, False, True):
        assert hub_norms(model.train(mode)) == 0
    torch.testing.assert_close(model(**batch()).loss, expected)
    assert not report.left and not report.bypassed

    report.undo()
    assert hub_norms(model) == 5


@swaps_kernels
def test_a_kernel_that_the_user_chose_stays_and_is_reported():
    import kernels

    model = tiny()
    report = opforge.accelerate(model)
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": Repository()}}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING)
    assert not {"rms_norm", "add_rms_norm"} & (operators_of(model) | listed(report))
    assert hub_norms(model) == 5
    assert report.left[NORM] == "something else has replaced its forward"


def test_no_field_slides_into_the_place_of_the_logits():
    expected, got = (model(**batch(), output_hidden_states=True) for model in pair())
    assert isinstance(got, type(expected))
    for output in (got, type(got)(dict(got))):  # Mixed precision makes such a copy.
        with pytest.warns(UserWarning, match="linear_cross_entropy"):
            assert output[1] is None
        assert [type(each) for each in output[2:]] == [type(each) for each in expected[2:]]
        assert len(output.to_tuple()) == len(expected.to_tuple())


def test_only_a_reader_of_the_logits_is_told_how_to_get_them():
    stock, fast = pair()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error")
        output = pickle.loads(pickle.dumps(fast(**batch(), use_cache=False)))
        assert output[0] is output.loss and "loss" in repr(output)
    with pytest.warns(UserWarning, match=r'skip=\["linear_cross_entropy"\]'):
        assert output.logits is None
    with pytest.raises(KeyError, match="skip="):
        output["logits"]

    expected = stock(**batch()).logits
    torch.testing.assert_close(
        fast(**batch(), return_dict=False)[1], expected, rtol=1e-4, atol=1e-4
    )
    report = opforge.accelerate(stock, skip=["linear_cross_entropy"])
    assert report.left == {"": "skip names linear_cross_entropy"}
    torch.testing.assert_close(stock(**batch()).logits, expected, rtol=1e-4, atol=1e-4)
