"""verify covers small calls. These are large enough for each block to take several tiles."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opforge
from opforge import ops
from support.docs import blocks

SIZES = [(8192, 2048, 2048), (4400, 72, 2824), (2900, 1096, 3400)]


@pytest.fixture
def hopper():
    if torch.version.hip or torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    with opforge.trace() as calls:
        yield
    assert {call.impl for call in calls if "linear" in call.op} == {"vendor.cuda_hopper"}


def eighths(*shape, dtype):
    """Their products add up without rounding, so in any order."""
    return (torch.randint(-4, 5, shape, device="cuda") / 8).to(dtype)


def product(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def assert_same(got, expected):
    """But for the last bits, where the compiler may have fused the activation's steps otherwise."""
    rtol = 2 * torch.finfo(got[0].dtype).eps
    torch.testing.assert_close(tuple(got), tuple(expected), rtol=rtol, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "width", "inner"), SIZES)
def test_the_results_are_those_of_the_separate_kernels(tokens, width, inner, dtype, hopper):
    x, weights = eighths(tokens, width, dtype=dtype), eighths(2, inner, width, dtype=dtype)
    gate, up = (product(x, weight.T) for weight in weights)
    down = eighths(width, inner, dtype=dtype)
    forward = ops.swiglu(gate, up), gate, up
    backward = ops.swiglu_recompute_backward(product(x, down), gate, up)

    for _ in range(5):  # A race need not show at once.
        assert_same(ops.linear_swiglu(x, *weights), forward)
        assert_same(ops.swiglu_linear_backward(x, down, gate, up), backward)


@pytest.mark.gpu
def test_from_a_new_thread_and_in_a_cuda_graph(hopper):
    x, *weights = eighths(3, 512, 512, dtype=torch.bfloat16)
    expected = ops.linear_swiglu(x, *weights)
    ops.linear_swiglu(x, *weights)  # Its memory is free again, so the thread allocates none.

    with ThreadPoolExecutor(1) as thread:
        assert_same(thread.submit(ops.linear_swiglu, x, *weights).result(), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = ops.linear_swiglu(x, *weights)
    graph.replay()
    assert_same(got, expected)


def test_the_example_in_the_docs():
    exec(blocks("docs/operators/swiglu.md", "python")[1], names := {"torch": torch, "ops": ops})
    assert names["out"].shape == names["gate"].shape == (4, 256)
