import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import opforge
from opforge import ops
from support.docs import blocks


def projections(length, keys, size, device, dtype=torch.float32):
    """Laid out as a model's linear layers give them."""
    torch.manual_seed(0)
    shapes = [(2, length, 6, size), (2, keys, 2, size), (2, keys, 2, size)]
    return [torch.randn(each).to(device, dtype).transpose(1, 2).requires_grad_() for each in shapes]


def with_gradients(out, args):
    upstream = torch.arange(out.numel(), device=out.device).view(out.shape) % 7 / 4 - 0.75
    return out.detach(), *torch.autograd.grad(out, args, upstream.to(out.dtype))


def check(args, causal, scale, tolerance):
    with opforge.trace() as calls:
        got = with_gradients(ops.attention(*args, causal=causal, scale=scale), args)
    q, k, v = (each.double() for each in args)
    scores = q @ k.repeat_interleave(3, 1).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    exact = with_gradients(scores.softmax(-1) @ v.repeat_interleave(3, 1), args)

    assert_close(got, exact, rtol=tolerance, atol=tolerance, check_dtype=False)
    assert [call.impl for call in calls] == ["vendor.sdpa"] * 2


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("length", "keys", "size"), [(1, 1, 8), (70, 70, 64), (3, 40, 12)])
def test_grouped_heads_match_the_definition(device, length, keys, size, causal):
    check(projections(length, keys, size, device), causal, None, 1e-4)


@pytest.mark.parametrize("scale", [0.0, -0.2, 0.2])
def test_any_scale(device, scale):
    check(projections(9, 9, 16, device), True, scale, 1e-4)


def check_masked_tiles(device, dtype, tolerance):
    """Finite keys, so that the gradients are too, whose scores overflow to minus infinity."""
    q, k, v = projections(3, 1300, 64, device, dtype)
    q.detach().abs_().add_(1)
    k.detach()[:, :, :600] = k.detach()[:, :, 640:] = -1e38
    check([q, k, v], False, None, tolerance)


def test_whole_tiles_of_keys_may_score_minus_infinity(device):
    check_masked_tiles(device, torch.float32, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["FLASH", "CUDNN", "EFFICIENT"])
@pytest.mark.parametrize("causal", [False, True])
def test_each_of_pytorchs_gpu_kernels(backend, causal):
    with sdpa_kernel([getattr(SDPBackend, f"{backend}_ATTENTION"), SDPBackend.MATH]):
        check(projections(70, 70, 64, "cuda", torch.float16), causal, None, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["FLASH", "CUDNN", "EFFICIENT"])
def test_masked_tiles_in_each_of_pytorchs_gpu_kernels(backend):
    with sdpa_kernel([getattr(SDPBackend, f"{backend}_ATTENTION"), SDPBackend.MATH]):
        check_masked_tiles("cuda", torch.bfloat16, 5e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_cuda_graph_holds_both_passes(dtype):
    args = projections(70, 70, 64, "cuda", dtype)
    with_gradients(ops.attention(*args, causal=True), args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(ops.attention(*args, causal=True), args)

    args[0].detach().normal_()
    graph.replay()

    assert_close(captured, with_gradients(ops.attention(*args, causal=True), args))


def test_it_compiles_and_equals_the_builtin(device):
    args = projections(5, 8, 16, device)
    compiled = torch.compile(ops.attention, backend="aot_eager", fullgraph=True, dynamic=True)

    builtin = scaled_dot_product_attention(*args, is_causal=True, enable_gqa=True)

    assert_close(with_gradients(compiled(*args, causal=True), args), with_gradients(builtin, args))


def test_second_derivatives():
    args = projections(3, 3, 2, "cpu", torch.float64)

    assert torch.autograd.gradgradcheck(ops.attention, (*args, True), fast_mode=True)


def test_heads_must_divide():
    q, k = torch.randn(1, 3, 4, 8), torch.randn(1, 2, 4, 8)

    with pytest.raises(opforge.Error, match="heads of q must be a multiple"):
        ops.attention(q, k, k)


def test_the_manual():
    for example in blocks("docs/operators/attention.md", "python"):
        exec(example, {})
