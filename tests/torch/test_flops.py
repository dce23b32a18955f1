"""What FlopCounterMode makes of operators."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import opforge
from opforge import ops
from support import python

ROWS, DEPTH, COLUMNS = 8, 16, 32
PRODUCT = 2 * ROWS * DEPTH * COLUMNS


def normal(*shape):
    return torch.randn(shape, requires_grad=True)


def counted(function):
    with FlopCounterMode(display=False) as counter:
        result = function()
    return counter.get_total_flops(), result


def gemm():
    return ops.generic_gemm(normal(ROWS, DEPTH), normal(COLUMNS, DEPTH), trans_b=True)


def grouped():
    offsets = torch.tensor([3, 3, ROWS], dtype=torch.int32)  # Two more rows are in no group.
    return ops.grouped_matmul(normal(ROWS + 2, DEPTH), normal(3, DEPTH, COLUMNS), offsets)


def loss(**options):
    target = torch.zeros(ROWS, dtype=torch.int64)
    return ops.linear_cross_entropy(normal(ROWS, DEPTH), normal(COLUMNS, DEPTH), target, **options)


def attention():
    keys = normal(1, 1, COLUMNS, DEPTH)
    return ops.attention(normal(1, 2, ROWS // 2, DEPTH), keys, keys)


def alone_in_its_group():
    return ops.matmul_all_reduce(normal(ROWS, DEPTH), normal(DEPTH, COLUMNS))


def norm():
    return ops.rms_norm(normal(ROWS, DEPTH), normal(DEPTH))


@pytest.mark.parametrize(
    ("call", "forward", "backward"),
    [
        (gemm, 1, 2),
        (grouped, 1, 2),
        (loss, 3, 0),  # The forward pass makes the gradients too.
        (functools.partial(loss, precompute="none"), 1, 3),  # Backward makes the logits again.
        (attention, 2, 5),  # Backward makes the scores again, as PyTorch counts for its own.
        (alone_in_its_group, 1, 2),
        (norm, 0, 0),
    ],
)
def test_products_are_counted_forward_and_backward(call, forward, backward):
    flops, result = counted(call)

    assert flops == forward * PRODUCT
    assert counted(result.sum().backward)[0] == backward * PRODUCT


def test_fake_tensors_are_counted_unless_the_cost_is_data(caplog):
    with FakeTensorMode():
        assert counted(gemm)[0] == PRODUCT
        assert counted(grouped)[0] == 0
    assert "the FLOPs of grouped_matmul are counted as 0" in caplog.text


def test_counting_runs_the_kernel_once_and_no_reference(probe):
    weight = torch.ones(4)
    with opforge.trace() as calls:
        counted(lambda: probe.step(weight, torch.ones(4), 4))

    assert weight.tolist() == [0.75] * 4 and [call.impl for call in calls] == ["vendor.cpu"]


def test_the_counter_may_be_imported_last_and_is_never_imported_for_nothing():
    program = """
        import sys, torch, opforge
        gemm, x = opforge.ops.generic_gemm, torch.ones(2, 2)
        assert not {"torch.utils.flop_counter", "torch.distributed.tensor"} & set(sys.modules)
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            gemm(x, x)
        print(counter.get_total_flops())
    """
    assert python(program).stdout == "16\n"
