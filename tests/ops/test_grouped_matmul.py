import pytest
import torch
from torch.testing import assert_close

import opforge
from opforge import ops
from support import python
from support.docs import blocks
from support.gpus import is_hopper

IMPLEMENTATIONS = [
    ("cpu", "vendor.aten"),
    ("cpu", "reference.torch"),
    pytest.param("cuda", "vendor.grouped_mm", marks=pytest.mark.gpu),
    pytest.param("cuda", "portable.triton", marks=pytest.mark.gpu),
]


def check(device, impl, rows, depth, width, ends, meaning=None, transposed=False):
    """Small whole numbers multiply exactly, so the result is the definition's, rounded once."""
    torch.manual_seed(0)
    shapes = [(rows, depth), (len(ends), depth, width), (rows, width)]
    x, weight, dy = (torch.randint(-1, 2, shape, device=device).bfloat16() for shape in shapes)
    weight = weight.mT.contiguous().mT if transposed else weight
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    row = torch.arange(rows, device=device)
    group = torch.bucketize(row, torch.tensor(meaning or ends, device=device), right=True)
    member = torch.nn.functional.one_hot(group, len(ends) + 1)[:, :-1].double()
    inputs = x.requires_grad_(), weight.requires_grad_()
    exact = torch.einsum("te,etn->tn", member, x.double() @ weight.double())

    torch.full((1 << 18,), torch.nan, device=device)  # What an unwritten output would show.
    with opforge.policy(prefer=impl), opforge.trace() as calls:
        out = ops.grouped_matmul(x, weight, offsets)
        gradients = torch.autograd.grad(out, inputs, dy)

    assert_close(out, exact.bfloat16(), rtol=0, atol=0)
    assert_close(gradients, torch.autograd.grad(exact, inputs, dy.double()), rtol=0, atol=0)
    assert gradients[1].stride() == weight.stride()
    return {call.impl for call in calls}


@pytest.mark.parametrize(("device", "impl"), IMPLEMENTATIONS)
@pytest.mark.parametrize("transposed", [False, True])
def test_uneven_and_empty_groups_and_spare_rows(device, impl, transposed):
    ends = [0, 1, 130, 130, 401, 1100, 1100]

    assert check(device, impl, 1300, 136, 264, ends, transposed=transposed) == {impl}


@pytest.mark.parametrize(("device", "impl"), IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("rows", "depth", "width", "ends"),
    [
        (1, 16, 16, [0, 1, 1]),
        (600, 16, 16, [0, 0, 0]),
        (3, 0, 8, [1, 2, 3]),
        (40, 7, 5, [9, 9, 40]),
    ],
)
def test_degenerate_sizes(device, impl, rows, depth, width, ends):
    check(device, impl, rows, depth, width, ends)


@pytest.mark.parametrize("kind", ["vendor", "reference"])
@pytest.mark.parametrize(("ends", "found"), [([-1, 4], -1), ([3, 2], 2), ([2, 5], 5)])
def test_a_bad_offset_is_an_error_on_cpu(kind, ends, found):
    x, offsets = torch.randn(4, 8), torch.tensor(ends, dtype=torch.int32)
    problem = f"(?s)offsets is out of range.*found: {found} at"

    with opforge.policy(prefer=kind):
        with pytest.raises(opforge.Error, match=problem):
            ops.grouped_matmul(x, torch.randn(2, 8, 8), offsets)
        with pytest.raises(opforge.Error, match=problem):
            ops.grouped_matmul_backward(x, x, offsets)


@pytest.mark.gpu
@pytest.mark.parametrize("impl", ["vendor.grouped_mm", "portable.triton", "reference.torch"])
def test_bad_offsets_are_clamped_on_gpu(impl):
    ends, meaning = [-(2**31), 300, 7, 450, 2**31 - 1, -5, 9], [0, 300, 300, 450, 1300, 1300, 1300]

    assert check("cuda", impl, 1300, 136, 264, ends, meaning) == {impl}


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("ends", "meaning"),
    [
        ([0, 1, 130, 130, 401, 1100, 1100], None),
        ([128, 256, 1300], None),
        ([0, 0, 0], None),
        ([-(2**31), 300, 7, 450, 2**31 - 1, -5, 9], [0, 300, 300, 450, 1300, 1300, 1300]),
    ],
)
def test_hoppers_kernels(ends, meaning, transposed):
    if not is_hopper():
        pytest.skip("needs Hopper")
    impl = "vendor.cuda_tma"

    assert check("cuda", impl, 1300, 256, 512, ends, meaning, transposed) == {impl}


@pytest.mark.slow
def test_the_cpu_needs_no_triton():
    python("""
        import sys
        sys.modules["triton"] = None
        import torch
        from opforge import ops
        x, weight = torch.ones(2, 3), torch.ones(1, 3, 4, requires_grad=True)
        ops.grouped_matmul(x, weight, torch.tensor([2], dtype=torch.int32)).sum().backward()
        assert weight.grad.eq(2).all()
    """)


def test_the_manual():
    for example in blocks("docs/operators/grouped_matmul.md", "python"):
        exec(example, {})
