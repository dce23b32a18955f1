"""verify compares its kernels with the reference. This ties the reference to what LoRA means."""

import torch
from torch.testing import assert_close

from opforge import ops
from support.docs import blocks


def test_it_is_an_mlp_whose_weights_have_the_adapters_added():
    torch.manual_seed(0)
    shapes = [(5, 6), (2, 7, 6), (2, 3, 6), (2, 7, 3), (3, 7)]
    x, weights, a, b, a_down = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    gate, up = x @ (weights + 0.5 * b @ a).mT
    expected = torch.nn.functional.silu(gate) * up

    got = ops.lora_swiglu(*(x @ weights.mT), x @ a.flatten(0, 1).T, *b, a_down, 0.5)

    assert_close(got, (expected, 0.5 * expected @ a_down.T))


def test_the_example_in_the_docs():
    exec("".join(blocks("docs/operators/lora_swiglu.md", "python")), names := {})
    assert names["low_down"].shape == (4, 16)
    assert names["low"].shape == (4, 32) and names["stacked_b"].shape == (512, 16)
