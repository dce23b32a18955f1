import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import opforge
from opforge import ops

KERNEL = {"cpu": "vendor.cpu", "cuda": "portable.triton"}


@pytest.fixture(params=["kernel", "reference"])
def impl(request, device):
    chosen = KERNEL[device] if request.param == "kernel" else "reference.torch"
    with opforge.policy(prefer=chosen, strict=True):
        yield chosen


def paged(lengths, device, heads=8, kv_heads=2, size=64, block=16, dtype=torch.float32):
    """Arguments in shuffled blocks with NaN in every unused slot, and dense attention's answer."""
    torch.manual_seed(0)
    width = -(-max(lengths) // block) + 1
    table = torch.randperm(len(lengths) * width).view(-1, width)
    cache = torch.full((table.numel(), 2, block, kv_heads, size), torch.nan, dtype=dtype)
    q, expected = torch.randn(len(lengths), heads, size).to(dtype), []
    for sequence, length in enumerate(lengths):
        tokens, at = torch.randn(length, 2, kv_heads, size).to(dtype), torch.arange(length)
        cache[table[sequence, at // block], :, at % block] = tokens
        table[sequence, -(-length // block) :] = -1
        k, v = tokens.double().permute(1, 2, 0, 3)
        query = q[sequence, :, None].double()
        expected.append(scaled_dot_product_attention(query, k, v, enable_gqa=True)[:, 0])
    args = (q, cache, table.int(), torch.tensor(lengths))
    q, cache, table, seq_lens = (each.to(device) for each in args)
    return [q, *cache.unbind(1), table, seq_lens], torch.stack(expected).to(device, dtype)


@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [
        ([1, 0, 16, 17, 300], {}),
        ([5000], {}),
        ([40] * 150, {"size": 16}),
        ([33, 600], {"heads": 3, "kv_heads": 3, "size": 80, "block": 1}),
        ([130], {"heads": 19, "kv_heads": 1, "size": 256, "block": 100}),
    ],
)
def test_it_equals_dense_attention(impl, device, lengths, sizes):
    args, expected = paged(lengths, device, **sizes)

    assert_close(ops.paged_attention(*args), expected)


def test_bfloat16_over_a_long_sequence(impl, device):
    args, expected = paged([3000, 7], device, size=128, dtype=torch.bfloat16)

    assert_close(ops.paged_attention(*args), expected, rtol=2e-2, atol=4e-3)


def test_large_scores_do_not_overflow(impl, device):
    args, _ = paged([700], device)
    q, k, v, table, _ = args
    k[table[0, 30], 5] = q[0, ::4] * 1000
    q[:] = q[:, ::4].repeat_interleave(4, 1)

    assert_close(ops.paged_attention(*args)[0], v[table[0, 30], 5].repeat_interleave(4, 0))


@pytest.mark.parametrize("visible", [[0], [1999], [700, 701, 1500]], ids=str)
def test_whole_tiles_of_keys_may_score_minus_infinity(impl, device, visible):
    q, (k, v) = torch.ones(1, 2, 16, device=device), torch.randn(2, 125, 16, 1, 16, device=device)
    k.fill_(-torch.inf).view(2000, 16)[visible] = -30
    table, length = torch.arange(125, device=device)[None], torch.tensor([2000], device=device)

    out = ops.paged_attention(q, k, v, table, length)

    assert_close(out, v.view(2000, 16)[visible].mean(0).expand_as(out))


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    ("name", "bad"), [("block_table", -1), ("block_table", 6), ("seq_lens", -1), ("seq_lens", 49)]
)
def test_an_index_out_of_range_is_an_error_on_cpu(impl, name, bad):
    args, _ = paged([20, 5], "cpu")
    args[3 if name == "block_table" else 4].view(-1)[1] = bad

    with pytest.raises(opforge.Error, match=f"(?s){name} is out of range.*{bad}"):
        ops.paged_attention(*args)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_bad_blocks_and_lengths_are_skipped_on_gpu(impl):
    args, expected = paged([32, 304, 16], "cuda")
    *_, table, seq_lens = args
    table[0, 2:4] = torch.tensor([2**31 - 1, table.numel()])
    seq_lens[:] = torch.tensor([64, 2**40, -7])
    expected[2] = 0

    assert_close(ops.paged_attention(*args), expected)


@pytest.mark.gpu
def test_a_cuda_graph_follows_growing_sequences():
    args, expected = paged([900, 40], "cuda")
    args[4] -= 39
    ops.paged_attention(*args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ops.paged_attention(*args)

    args[4] += 39
    graph.replay()

    assert_close(out, expected)
