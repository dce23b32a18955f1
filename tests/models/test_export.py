import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import opforge
from support.models import batch, pair


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(input_ids=ids, use_cache=False).logits


def test_torch_export_keeps_the_operators_and_a_dynamic_length():
    stock, fast = (Logits(model).eval() for model in pair("qwen3"))
    ids = batch()["input_ids"]
    program = torch.export.export(fast, (ids,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    with opforge.trace() as calls:
        assert_close(program.module()(ids[:, :7]), stock(ids[:, :7]), rtol=1e-4, atol=1e-4)
    assert {call.op for call in calls} == {"rms_norm", "add_rms_norm", "rope", "swiglu"}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_onnx(family):
    stock, fast = (Logits(model).eval() for model in pair(family))
    ids = batch()["input_ids"]
    (got,) = torch.onnx.export(fast, (ids,), dynamo=True, verbose=False)(ids)
    assert_close(got, stock(ids), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_flops_are_counted_as_for_the_stock_model(family):
    flops = []
    for model in pair(family, experts_implementation="eager"):
        for training in (False, True):
            with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(training):
                loss = model(**batch()).loss
                if training:
                    loss.backward()
            flops.append(counter.get_total_flops())
    assert flops[:2] == flops[2:] and all(flops)
