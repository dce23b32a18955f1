import pytest
import torch
from torch.testing import assert_close

import opforge
from opforge import ops
from support.docs import blocks

KINDS = ["vendor", "reference"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=KINDS)
def kind(request):
    with opforge.policy(prefer=request.param, strict=True):
        yield request.param


def layer(x, router, up, down, k=2):
    weights, ids = ops.moe_topk(x @ router, k)
    rows, row_index, offsets = ops.moe_permute(x, ids, len(up))
    rows = ops.grouped_matmul(ops.grouped_matmul(rows, up, offsets).tanh(), down, offsets)
    return ops.moe_unpermute(rows, row_index, weights)


def dense_layer(x, router, up, down, k=2):
    """Every expert on every token, with none of the operators under test."""
    weights, ids = (x @ router).softmax(-1).topk(k)
    gates = x.new_zeros(len(x), len(up)).scatter(1, ids, weights / weights.sum(1, keepdim=True))
    return torch.einsum("te,eth->th", gates, (x @ up).tanh() @ down)


def parameters(tokens, device, dtype=torch.float32, experts=8):
    shapes = [(tokens, 32), (32, experts), (experts, 32, 48), (experts, 48, 32)]
    return [(torch.randn(each, device=device) / 4).to(dtype).requires_grad_() for each in shapes]


def with_gradients(function, args):
    out = function(*args)
    return out.detach(), *torch.autograd.grad(out.square().sum(), args)


@pytest.mark.parametrize("tokens", [0, 1, 3, 300])
def test_a_layer_equals_running_every_expert(device, tokens):
    args = parameters(tokens, device)

    with opforge.trace() as calls:
        got = with_gradients(layer, args)

    assert_close(got, with_gradients(dense_layer, args), rtol=1e-4, atol=1e-4)
    assert {"moe_topk_backward", "moe_unpermute_backward"} <= {call.op for call in calls}
    assert [call for call in calls if call.impl.startswith("reference")] == []


def test_a_layer_compiles_whole_for_any_number_of_tokens(device):
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (70, "fail_on_recompile")):
        args = parameters(tokens, device)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, args), with_gradients(layer, args))


def test_a_layer_runs_under_autocast(device):
    args = parameters(9, device, experts=2)

    with torch.autocast(device, torch.bfloat16):
        out = layer(*args)
    gradients = torch.autograd.grad(out.float().square().sum(), args)

    assert out.dtype == torch.bfloat16
    assert_close((out.float(), *gradients), with_gradients(dense_layer, args), rtol=0.1, atol=0.1)


def test_a_layer_has_second_derivatives():
    shapes = [(3, 2), (2, 3), (3, 2, 2), (3, 2, 2)]
    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    assert torch.autograd.gradgradcheck(layer, args, fast_mode=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tokens", [1, 3000])
def test_a_cuda_graph_of_a_layer_follows_new_routing(tokens, dtype):
    args = parameters(tokens, "cuda", dtype)
    with_gradients(layer, args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(layer, args)

    for _ in range(3):
        args[0].detach().normal_()
        graph.replay()
        assert_close(captured, with_gradients(layer, args), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("tokens", "k", "experts"), [(128, 2, 5), (129, 2, 5), (2, 300, 7), (9000, 8, 600), (4, 0, 3)]
)
def test_permute_is_a_stable_sort(kind, device, tokens, k, experts):
    x = torch.randn(tokens, 4, device=device)
    ids = torch.randint(experts, (tokens, k), device=device)

    rows, row_index, offsets = ops.moe_permute(x, ids, experts)

    assert torch.equal(row_index.flatten(), ids.flatten().argsort(stable=True).argsort().int())
    assert torch.equal(rows[row_index], x[:, None].expand(-1, k, -1))
    assert torch.equal(offsets, ids.flatten().bincount(minlength=experts).cumsum(0).int())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_unpermute_takes_weights_of_any_dtype(kind, device, dtype):
    rows = torch.tensor([[1.0], [10], [100]], device=device).bfloat16().requires_grad_()
    weights = torch.tensor([[0.5, 2], [1, 1]], device=device, dtype=dtype, requires_grad=True)

    out = ops.moe_unpermute(rows, torch.tensor([[2, 0], [0, 0]], device=device), weights)
    out.sum().backward()

    assert out.tolist() == [[52], [2]]
    assert rows.grad.tolist() == [[4], [0], [0.5]]
    assert weights.grad.tolist() == [[100, 1], [1, 1]]


@pytest.mark.parametrize("bad", [-1, 4, 2**32 + 1])
def test_an_index_out_of_range_is_an_error_on_cpu(kind, bad):
    x, index = torch.randn(4, 4), torch.tensor([[0, 1], [2, bad]])

    for name, call in [
        ("expert_ids", lambda: ops.moe_permute(x[:2], index, 4)),
        ("expert_ids", lambda: ops.moe_topk_backward(x[:2, :2], x[:2], index, True)),
        ("row_index", lambda: ops.moe_unpermute(x, index)),
        ("row_index", lambda: ops.moe_unpermute_backward(x[:2], x, index, None)),
    ]:
        with pytest.raises(opforge.Error, match=f"(?s){name} is out of range.*{bad}"):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 200])
@pytest.mark.parametrize("bad", [-1, 4, 2**32 + 1, -(2**40)])
def test_a_choice_out_of_range_is_dropped_on_gpu(kind, tokens, bad):
    x = torch.randn(tokens, 8, device="cuda", requires_grad=True)
    weights = torch.ones(tokens, 2, device="cuda", requires_grad=True)
    ids = torch.tensor([[bad, 3]] * tokens, device="cuda")

    rows, row_index, offsets = ops.moe_permute(x, ids, 4)
    out = ops.moe_unpermute(rows, row_index.long().where(row_index >= 0, bad * tokens), weights)
    out.sum().backward()

    assert offsets.tolist() == [0, 0, 0, tokens]
    assert row_index.tolist() == [[-1, token] for token in range(tokens)]
    assert torch.equal(rows, torch.cat([x, torch.zeros_like(x)]))
    assert torch.equal(out, x)
    assert torch.equal(x.grad, torch.ones_like(x))
    assert_close(weights.grad, x.sum(1, keepdim=True) * (ids == 3))
    assert not ops.moe_topk_backward(x[:, :2], x[:, :4], ids, True).any()


def test_the_manual():
    for example in blocks("docs/operators/moe.md", "python"):
        exec(example, {})
