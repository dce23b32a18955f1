"""The operators that are made of hopper/product.h.

verify covers small calls. These are large enough for each block to take several tiles.
"""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opforge
from opforge import ops
from support.docs import blocks
from support.gpus import is_hopper

OPERATORS = [
    "linear_swiglu",
    "swiglu_linear_backward",
    "multi_matmul",
    "linear_cross_entropy_logits_backward",
]
SIZES = [(8192, 2048, 2048), (4400, 72, 2824), (2900, 1096, 3400)]


@pytest.fixture
def hopper():
    if not is_hopper():
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    with opforge.trace() as calls:
        yield
    assert {call.impl for call in calls if call.op in OPERATORS} == {"vendor.cuda_hopper"}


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


def stored(layout, rows, columns, dtype):
    if layout == "transposed":
        return eighths(columns, rows, dtype=dtype).T
    if layout == "sliced":
        return eighths(rows, columns + 24, dtype=dtype)[:, 8:-16]
    return eighths(rows, columns, dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("left", ["plain", "transposed", "sliced"])
@pytest.mark.parametrize("right", ["plain", "transposed", "sliced"])
def test_sums_of_products_are_exact_in_every_layout(left, right, dtype, hopper):
    results = [
        (4400, 2824, [16, 1096]),
        (0, 8, [8]),
        (264, 40, [8]),
        (2904, 1000, [72, 8, 64, 200]),
    ]
    terms = [
        [(stored(left, rows, k, dtype), stored(right, k, columns, dtype)) for k in depths]
        for rows, columns, depths in results
    ]
    expected = [sum(a.float() @ b.float() for a, b in each).to(dtype) for each in terms]
    lefts, rights = zip(*(term for each in terms for term in each), strict=True)

    for _ in range(3):
        outs = [torch.full_like(each, torch.nan) for each in expected]
        ops.multi_matmul(outs, lefts, rights, [len(each) for each in terms])
        assert all(map(torch.equal, outs, expected))


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [8, 1000, 33000])
def test_slopes_of_rows_that_are_high_low_peaked_masked_or_not_numbers(classes, hopper):
    hidden, weight = (eighths(rows, 64, dtype=torch.bfloat16) for rows in (700, classes))
    hidden[:, :3], weight[:, 0], weight[:, 1:3] = 0, 1, 0
    hidden[:600, 0] = torch.linspace(-150, 150, 600)  # Moves a whole row.
    hidden[::7, 1], weight[classes // 2, 1] = 100, 2  # Lifts one class.
    hidden[:, 2], weight[: classes // 3, 2] = 1, -torch.inf
    hidden[600], hidden[601, 0] = torch.nan, 1e30
    target = torch.randint(classes // 3, classes, (700,), device="cuda")
    target[::14], target[603:606] = classes // 2, torch.tensor([-100, classes, 2**40])
    logits = product(hidden, weight.T).double() * 0.5
    is_target = torch.arange(classes, device="cuda") == target[:, None]

    slopes, total, normaliser, picked = ops.linear_cross_entropy_logits_backward(
        hidden, weight, target, 0.5
    )

    close = functools.partial(torch.testing.assert_close, check_dtype=False, equal_nan=True)
    close(slopes / total[:, None], logits.softmax(1) - is_target.double(), rtol=2**-7, atol=1e-6)
    close(normaliser, logits.logsumexp(1), rtol=1e-6, atol=1e-5)
    own = logits.gather(1, target.clamp(0, classes - 1)[:, None])[:, 0]
    close(picked, own.where(is_target.any(1), torch.nan), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [8, 520])
def test_launches_that_compete_for_the_processors(depth, hopper):
    a, b = eighths(2, 6000, depth, dtype=torch.bfloat16)
    expected = product(a, b.T)
    outs = [torch.full_like(expected, torch.nan) for _ in range(12)]
    streams = [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()

    for out, stream in zip(outs, itertools.cycle(streams)):
        with torch.cuda.stream(stream):
            ops.multi_matmul([out], [a], [b.T], [1])

    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out in outs)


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
    got[0].zero_()
    graph.replay()
    assert_same(got, expected)


def test_the_examples_in_the_docs():
    exec(blocks("docs/operators/multi_matmul.md", "python")[0], {})
    exec(blocks("docs/operators/swiglu.md", "python")[1], names := {"torch": torch, "ops": ops})
    assert names["out"].shape == names["gate"].shape == (4, 256)
