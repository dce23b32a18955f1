import pytest
import torch
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

import opforge
from opforge import ops
from support.docs import blocks


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("module", "options"),
    [
        (LlamaRMSNorm, {}),
        (Olmo2RMSNorm, {"round_first": False}),
        (Gemma2RMSNorm, {"offset": 1.0, "round_first": False}),
    ],
)
def test_it_rounds_where_the_model_does(module, options, device, dtype):
    torch.manual_seed(0)
    stock = module(512).to(device, dtype).requires_grad_(False)
    stock.weight.normal_()
    x = torch.randn(64, 512, device=device).to(dtype)

    with opforge.trace() as calls:
        differing = (ops.rms_norm(x, stock.weight, **options) != stock(x)).float().mean()

    assert differing < 0.002  # The other order would change a quarter of them.
    assert [call.impl for call in calls] == [f"vendor.{device}"]


def test_squares_are_added_in_float32(device):
    x = torch.full((2, 4096), 60000.0, dtype=torch.float16, device=device)

    assert torch.equal(ops.rms_norm(x, torch.ones_like(x[0])), torch.ones_like(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_nan_spoils_its_own_row_only(device, dtype):
    x = torch.ones(3, 37, dtype=dtype, device=device)
    x[1, 5] = torch.nan

    assert ops.rms_norm(x, x[0]).isnan().sum(1).tolist() == [0, 37, 0]


def test_the_manuals_example():
    exec(blocks("docs/operators/rms_norm.md", "python")[0], {})
