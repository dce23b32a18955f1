"""Models that the released commit pickled or exported. The release itself writes them here."""

import sys

import pytest
import torch
from released.record import check_out
from torch.testing import assert_close

import opforge
from support import python
from support.models import batch, operators_of, tiny

pytestmark = pytest.mark.slow
FAMILIES = ["llama", "mixtral"]

SAVE = """
    import sys, torch, opforge
    folder = sys.argv[1]
    assert opforge.__file__.startswith(folder)

    class Logits(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, ids):
            return self.model(input_ids=ids, use_cache=False).logits

    for family in sys.argv[2:]:
        model, inputs = torch.load(f"{folder}/{family}.stock", weights_only=False)
        report = opforge.accelerate(model)
        results = model.train()(**inputs).loss, model.eval()(**inputs).logits
        report.undo()
        report = opforge.accelerate(model)  # In that release, train() and eval() drop the norms.
        torch.save((model, report, results), f"{folder}/{family}.pickle")
        program = torch.export.export(Logits(model), (inputs["input_ids"],))
        torch.export.save(program, f"{folder}/{family}.pt2")
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = check_out(tmp_path_factory.mktemp("release"))
    for family in FAMILIES:
        torch.save((tiny(family), batch()), folder / f"{family}.stock")
    path = ":".join([str(folder / "src"), *filter(None, sys.path)])
    python(SAVE, folder, *FAMILIES, env={"PYTHONPATH": path, "OPFORGE_PREFER": "reference"})
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pickled_model_gives_the_same_results_and_can_be_undone(saved, family):
    model, report, (loss, logits) = torch.load(saved / f"{family}.pickle", weights_only=False)
    assert_close(model(**batch()).logits, logits, rtol=1e-4, atol=1e-4)
    assert operators_of(model) >= {"rms_norm", "add_rms_norm", "swiglu"}
    assert_close(model.train()(**batch()).loss, loss)
    assert "linear_cross_entropy" in operators_of(model)
    assert model.generate(batch()["input_ids"], max_new_tokens=2).shape == (3, 13)
    assert "RMSNorm: rms_norm" in str(report)

    torch.save(model, saved / "again")
    assert "linear_cross_entropy" in operators_of(torch.load(saved / "again", weights_only=False))
    assert (
        "it is accelerated already" in opforge.accelerate(model.model.layers[0].mlp).left.values()
    )
    report.undo()
    assert not operators_of(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_exported_program_gives_the_same_results(saved, family):
    ids = batch()["input_ids"]
    assert opforge.ops.rms_norm  # This registers the operators that the program names.
    with opforge.trace() as calls:
        got = torch.export.load(saved / f"{family}.pt2").module()(ids)
    assert_close(got, tiny(family).eval()(ids).logits, rtol=1e-4, atol=1e-4)
    assert {call.op for call in calls} >= {"rms_norm", "add_rms_norm", "swiglu"}
