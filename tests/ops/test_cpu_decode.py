"""The decoding kernels on the CPU, where their work is cut into blocks, tiles and threads."""

import pytest
import torch

import opforge
from opforge import ops

pytestmark = pytest.mark.usefixtures("fallbacks")


@pytest.fixture(params=[1, 2, 5], autouse=True)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def whole_numbers(*shape, dtype=torch.float32):
    """Their products add up exactly, in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 7, 8, 19])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("quantised", [False, True])
def test_every_sum_of_a_product_lands_in_its_place(rows, dtype, quantised):
    width, heights = 251, (701, 2, 530)
    x, bias = whole_numbers(rows, width + 3, dtype=dtype)[:, 3:], whole_numbers(1233, dtype=dtype)
    residual = whole_numbers(rows, 1240, dtype=dtype)[:, 7:]
    stored = torch.int8 if quantised else dtype
    weights = [whole_numbers(height, width + 1, dtype=stored)[:, 1:] for height in heights]
    scales = whole_numbers(1233) if quantised else None

    got = ops.decode_linear(x, *weights, bias, scales, residual, out_dtype=torch.float32)

    sums = x.float() @ torch.cat(weights).float().T
    assert torch.equal(got, sums * (scales if quantised else 1) + bias + residual)


@pytest.mark.parametrize("rows", [1, 11])
def test_each_gate_meets_its_own_up_row(rows):
    x, weights = torch.randn(rows, 96), whole_numbers(2, 1301, 96, dtype=torch.int8)
    bias, scales = torch.randn(2602), torch.rand(2602) / 20

    got = ops.decode_gated_linear(x, *weights, bias, scales)

    gate, up = (x @ weights.flatten(0, 1).float().T * scales + bias).chunk(2, dim=1)
    torch.testing.assert_close(got, torch.nn.functional.silu(gate) * up, atol=1e-4, rtol=1e-4)


def test_a_row_gets_the_same_bits_alone_and_in_a_batch():
    x, weight, norm_weight = torch.randn(8, 200), torch.randn(333, 200), torch.randn(200)

    alone = [ops.decode_linear(row[None], weight, norm_weight=norm_weight) for row in x]

    assert torch.equal(ops.decode_linear(x, weight, norm_weight=norm_weight), torch.cat(alone))


@pytest.mark.parametrize(("heads", "groups", "size"), [(9, 3, 64), (11, 1, 77), (2, 2, 128)])
@pytest.mark.parametrize("starts", [[0], [3, 690, 701]])
def test_split_attention_reads_only_the_live_places(heads, groups, size, starts):
    slot, q = 700, torch.randn(len(starts), heads, size)
    k, v = torch.full((2, len(starts), groups, 720, size), torch.nan)[..., :710, :]
    expected = torch.zeros_like(q)
    for row, start in enumerate(starts):
        if start <= slot:
            live = k[row, :, start : slot + 1].normal_(), v[row, :, start : slot + 1].normal_()
            expected[row] = torch.nn.functional.scaled_dot_product_attention(
                q[row, :, None], *live, scale=0.3, enable_gqa=True
            )[:, 0]

    got = ops.decode_attention(q, k, v, torch.tensor(starts), torch.tensor([slot]), 0.3)

    torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 50},
        {"top_k": 3000, "temperature": 3.0},
        {"top_p": 0.9},
        {"top_k": 40, "top_p": 0.6, "min_p": 0.2},
        {"min_p": 0.01},
    ],
    ids=str,
)
@pytest.mark.parametrize("shift", [0.0, -60.0])
def test_sampling_draws_the_references_tokens_among_ties(options, shift):
    logits = (torch.randn(7, 33001) * 6).round() / 2 + shift
    logits[:, ::3] = -torch.inf
    uniform = torch.rand(7)

    with opforge.policy(prefer="reference"):
        expected = ops.sample(logits, uniform, **options)

    assert torch.equal(ops.sample(logits, uniform, **options), expected)


def test_logits_that_are_not_finite_still_give_a_class():
    logits = torch.randn(3, 200)
    logits[0, [70, 150]], logits[1, [131, 199]], logits[2] = torch.nan, torch.inf, -torch.inf

    assert ops.sample(logits).tolist() == [70, 131, 0]
    assert ops.sample(logits, torch.rand(3), top_k=5, top_p=0.5).tolist() == [0, 0, 0]
