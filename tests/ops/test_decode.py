"""The decoding operators, against the unfused operations that a model runs."""

import pytest
import torch
from torch.nn import functional

import opforge
from opforge import ops
from support.docs import blocks

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture
def random(device):
    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=torch.float32, std=1.0):
        return (torch.randn(shape, generator=generator) * std).to(device, dtype)

    return make


def assert_near(got, exact, dtype):
    """Within a few roundings of the largest element."""
    error = 100 * torch.finfo(torch.float32).eps + 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(got.double(), exact, rtol=0, atol=error * exact.abs().max().item())


def normed(x, weight, offset=0.0):
    return functional.rms_norm(x.double(), x.shape[-1:], offset + weight.double(), 1e-6)


def test_the_manuals_example():
    exec(blocks("docs/operators/decode.md", "python")[0], {})


@DTYPES
@pytest.mark.parametrize("quantised", [False, True], ids=["plain", "int8"])
@pytest.mark.parametrize(("rows", "width"), [(1, 2048), (8, 8208), (19, 80), (3, 77)])
def test_products_are_the_unfused_layers(rows, width, quantised, dtype, random):
    x, gain = random(rows, width, dtype=dtype, std=3), random(width, dtype=dtype)
    weight, scales = random(70, width, dtype=dtype, std=width**-0.5), None
    exact = weight.double()
    if quantised:
        scales = weight.float().abs().amax(1) / 128
        weight = (weight / scales[:, None]).round().clamp(-128, 127).to(torch.int8)
        exact = weight * scales.double()[:, None]
    bias, residual = random(70, dtype=dtype), random(rows, 70, dtype=dtype)
    shared = {"bias": bias, "scales": scales}

    plain = ops.decode_linear(x, *weight.split([33, 20, 17]), residual=residual, **shared)
    head = ops.decode_linear(x, weight, norm_weight=gain, out_dtype=torch.float32, **shared)
    gated = ops.decode_gated_linear(x, *weight.chunk(2), norm_weight=gain, offset=1.0, **shared)

    assert (plain.dtype, head.dtype, gated.dtype) == (dtype, torch.float32, dtype)
    assert_near(plain, x.double() @ exact.T + bias + residual, dtype)
    assert_near(head, normed(x, gain) @ exact.T + bias, dtype)
    gate, up = (normed(x, gain, 1.0) @ exact.T + bias).chunk(2, dim=1)
    assert_near(gated, functional.silu(gate) * up, dtype)


@DTYPES
def test_every_int8_value_is_exact(dtype, device):
    codes = torch.arange(-128, 128, device=device).to(torch.int8).view(16, 16)
    x = torch.eye(16, device=device, dtype=dtype)

    got = ops.decode_linear(x, codes, scales=torch.ones(16, device=device))

    assert torch.equal(got, codes.T.to(dtype))


def test_a_float16_norm_takes_activations_near_the_top_of_its_range(random):
    x, gain = random(2, 64, dtype=torch.float16, std=1e4), random(64, dtype=torch.float16, std=20)
    weight = random(5, 64, dtype=torch.float16)

    got = ops.decode_linear(x, weight, norm_weight=gain)

    assert_near(got, normed(x, gain) @ weight.double().T, torch.float16)


def test_int8_weights_need_scales(random):
    with pytest.raises(opforge.Error, match="int8 and come with scales"):
        ops.decode_linear(random(1, 8), random(4, 8).to(torch.int8))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_cache_is_a_norm_then_rope_then_a_write(interleaved, random, device):
    qkv, gains, (cos, sin) = random(2, 7 * 24), random(2, 24), random(2, 9, 16)
    caches = random(2, 2, 2, 5, 24)
    slot, positions = torch.tensor([3], device=device), torch.tensor([8, 2], device=device)
    q, k, v = qkv.view(2, 7, 1, 24).split([3, 2, 2], dim=1)
    tables = (cos[positions, None], sin[positions, None])
    q, k = ops.rope(
        ops.rms_norm(q, gains[0]), ops.rms_norm(k, gains[1]), *tables, interleaved, partial=True
    )
    expected = caches.clone()
    expected[:, :, :, 3:4] = torch.stack([k, v])

    got = ops.rope_cache(qkv, *caches, slot, positions, cos, sin, *gains, interleaved=interleaved)

    torch.testing.assert_close(got, q[:, :, 0])
    torch.testing.assert_close(caches, expected)


@pytest.mark.parametrize(("capacity", "first"), [(12, 3), (1500, 1300)])
def test_several_tokens_at_once_are_the_same_as_one_at_a_time(capacity, first, random, device):
    qkv, tables, caches = random(2, 5, 8 * 16), random(2, 9, 16), random(2, 2, 2, capacity, 16)
    starts = torch.tensor([0, first + 2], device=device)
    positions = torch.arange(10, device=device).view(2, 5)

    def attend(caches, qkv, positions, token):
        slot = torch.tensor([first + token], device=device)
        q = ops.rope_cache(qkv, *caches, slot, positions, *tables)
        return ops.decode_attention(q, *caches, starts, slot, 0.3, capacity - 6)

    in_turn = caches.clone()
    expected = torch.stack([attend(in_turn, qkv[:, t], positions[:, t], t) for t in range(5)], 1)

    got = attend(caches, qkv.flatten(0, 1), positions.flatten(), 0)

    torch.testing.assert_close(got, expected.flatten(0, 1))
    assert torch.equal(caches, in_turn)


@pytest.mark.parametrize("slot", [-1, 5, 2**40])
def test_a_slot_out_of_range_writes_nothing(slot, random, device):
    caches, index = random(4, 1, 1, 5, 8), torch.tensor([slot], device=device)
    before = caches.clone()

    ops.rope_cache(random(1, 24), caches[1], caches[2], index, index, *random(2, 3, 8))

    assert torch.equal(caches, before)


@DTYPES
@pytest.mark.parametrize(
    ("heads", "size", "capacity", "slot", "window"),
    [
        (8, 64, 300, 280, None),
        (6, 80, 300, 150, 64),
        (12, 64, 2500, 2400, None),
        (4, 128, 2500, 30, None),
        (8, 20, 2500, 2499, 1500),
    ],
)
def test_attention_ignores_nan_outside_its_span(
    heads, size, capacity, slot, window, dtype, random, device
):
    q, (k, v) = random(2, heads, size, dtype=dtype), random(2, 2, 2, capacity, size, dtype=dtype)
    starts, expected = [0, 27], []
    for row, start in enumerate(starts):
        begin = max(start, slot - window + 1) if window else start
        for cache in (k, v):
            cache[row, :, :begin] = cache[row, :, slot + 1 :] = torch.nan
        live = [cache[row, :, begin : slot + 1].double() for cache in (k, v)]
        query = q[row, :, None].double()
        expected.append(
            functional.scaled_dot_product_attention(query, *live, scale=0.3, enable_gqa=True)[:, 0]
        )
    places = (torch.tensor(each, device=device) for each in (starts, [slot]))

    got = ops.decode_attention(q, k, v, *places, 0.3, window)

    assert_near(got, torch.stack(expected), dtype)


@pytest.mark.parametrize("capacity", [8, 1500])
def test_a_row_with_no_place_gives_zeros(capacity, random, device):
    cache = torch.full((1, 1, capacity, 16), torch.nan, device=device)
    start = torch.tensor([4], device=device)

    got = ops.decode_attention(random(1, 4, 16), cache, cache, start, start - 1, 1.0)

    assert torch.equal(got, torch.zeros_like(got))


@pytest.mark.gpu
@pytest.mark.parametrize("capacity", [64, 2048])
def test_a_graph_of_overlapping_kernels_repeats_the_eager_steps(capacity):
    torch.manual_seed(0)
    options = {"device": "cuda", "dtype": torch.bfloat16}
    qkv, gate, up, down = (torch.randn(n, 512, **options) / 20 for n in (768, 512, 512, 512))
    gain, (cos, sin) = torch.ones(512, **options), torch.randn(2, capacity, 64, **options)
    x, caches = torch.randn(3, 512, **options), torch.randn(2, 3, 2, capacity, 64, **options)
    starts, uniform = torch.tensor([0, 5, 9], device="cuda"), torch.rand(3, device="cuda")
    positions = starts * 0 + 10

    def step(caches):
        state = x
        for _ in range(3):
            packed = ops.decode_linear(state, qkv, norm_weight=gain)
            q = ops.rope_cache(packed, *caches, positions[:1], positions, cos, sin)
            mixed = ops.decode_attention(q, *caches, starts, positions[:1], 0.125).flatten(1)
            inner = ops.decode_gated_linear(mixed, gate, up, norm_weight=gain)
            state = ops.decode_linear(inner, down, residual=state)
        logits = ops.decode_linear(state, qkv, out_dtype=torch.float32)
        return logits, ops.sample(logits, uniform, top_k=9, top_p=0.9)

    step(caches.clone())
    graph, eager_caches = torch.cuda.CUDAGraph(), caches.clone()
    with torch.cuda.graph(graph):
        replayed = step(caches)

    for position in range(10, capacity, capacity // 32):
        positions.fill_(position)
        x.normal_()
        graph.replay()
        assert all(map(torch.equal, replayed, step(eager_caches)))
