import pytest
import torch
from torch.testing import assert_close

import opforge
from opforge import ops
from support.docs import blocks


@pytest.mark.parametrize("unsqueeze_dim", [1, 2])
def test_it_matches_transformers_on_slices_of_a_packed_projection(unsqueeze_dim, device):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    packed = torch.randn(2, 19, 9, 32, device=device).movedim(2, unsqueeze_dim)
    q, k, _ = packed.split([5, 2, 2], unsqueeze_dim)
    cos, sin = torch.randn(2, 2, 19, 32, device=device)
    with opforge.trace() as calls:
        got = ops.rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)
    assert_close(got, apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim))
    assert [call.impl for call in calls] == [f"vendor.{device}"]


@pytest.mark.parametrize("width", [2, 22, 64])
def test_interleaved_is_a_complex_product(width, device):
    q, angles = (
        torch.randn(2, 3, 5, width, device=device),
        torch.randn(5, width // 2, device=device),
    )
    turned = torch.view_as_complex(q.unflatten(-1, (-1, 2))) * torch.exp(1j * angles)
    table = angles.repeat_interleave(2, -1)
    for got in ops.rope(q, q, table.cos(), table.sin(), interleaved=True):
        assert_close(got, torch.view_as_real(turned).flatten(-2))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("turned", "width"), [(32, 128), (16, 24), (6, 11), (16, 16)])
def test_a_partial_rotation_copies_the_other_columns(turned, width, interleaved, device):
    q, k = (torch.randn(2, heads, 5, width, device=device).bfloat16() for heads in (3, 1))
    q[..., turned:][..., :1] = torch.inf  # Multiplying it by a sine of 0 would give NaN.
    cos, sin = torch.randn(2, 5, turned, device=device).bfloat16()
    whole = ops.rope(q[..., :turned], k[..., :turned], cos, sin, interleaved)

    with opforge.trace() as calls:
        got = ops.rope(q, k, cos, sin, interleaved, partial=True)

    for out, x, first in zip(got, (q, k), whole, strict=True):
        assert torch.equal(out, torch.cat([first, x[..., turned:]], -1))
    assert [call.impl for call in calls] == [f"vendor.{device}"]


def test_a_partial_rotation_matches_gpt_neox(device):
    from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

    q, k, grad = torch.randn(3, 2, 4, 5, 64, device=device, requires_grad=True)
    cos, sin = torch.randn(2, 2, 5, 16, device=device)

    got, expected = ops.rope(q, k, cos, sin, partial=True), apply_rotary_pos_emb(q, k, cos, sin)

    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(each, (q, k), (grad, grad)) for each in (got, expected)))


@pytest.mark.parametrize(("width", "message"), [(10, "no wider than D"), (3, "must be even")])
def test_partial_tables_must_fit(width, message):
    q, table = torch.ones(1, 1, 3, 8), torch.ones(3, width)
    with pytest.raises(opforge.Error, match=message):
        ops.rope(q, q, table, table, partial=True)


@pytest.mark.parametrize(
    ("q", "k", "table", "message"),
    [
        ((2, 4, 3, 7), (2, 1, 3, 7), (3, 7), "D must be even"),
        ((2, 4, 3, 8), (2, 1, 4, 8), (3, 8), "may differ only in heads"),
        ((4, 3, 8), (1, 3, 8), (3, 8), r"must be \[B, heads, S, D\]"),
        ((2, 4, 3, 8), (2, 1, 3, 8), (3, 4), "narrower tables need partial=True"),
        ((2, 4, 3, 8), (2, 1, 3, 8), (3, 3, 8), "cos must be"),
    ],
)
def test_wrong_shapes_are_refused(q, k, table, message):
    with pytest.raises(opforge.Error, match=message):
        ops.rope(*map(torch.ones, (q, k, table, table)))


def test_dynamic_shapes_compile_once():
    torch.compiler.reset()
    compiled = torch.compile(ops.rope, fullgraph=True, dynamic=True, backend="eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, length in ((2, 5), (7, 9)):
            q, table = torch.randn(batch, 3, length, 8), torch.randn(batch, length, 8)
            assert_close(compiled(q, -q, table, -table), ops.rope(q, -q, table, -table))


def test_the_manuals_example():
    names = {}
    exec(blocks("docs/operators/rope.md", "python")[0], names)
    assert names["k"].shape == (2, 2, 16, 64)
