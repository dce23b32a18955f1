"""Every kind of argument and output, through real kernels."""

import numpy
import pytest
import torch

import opforge
from support import PROBE, cli, ran

X = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 9.0]])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, [6.0, 18.0]),
        ({"bias": torch.tensor([10.0, 20.0])}, [16.0, 38.0]),
        ({"mode": "mean"}, [2.0, 6.0]),
        ({"mode": "moyenne pondérée"}, [2.0, 6.0]),
        ({"negate": True}, [-6.0, -18.0]),
        ({"limit": 7.5}, [6.0, 7.5]),
        ({"negate": numpy.True_, "limit": torch.tensor(-7.0)}, [-7.0, -18.0]),
        ({"limit": 0}, [0.0, 0.0]),
        ({"limit": numpy.float32(7.5)}, [6.0, 7.5]),
    ],
)
def test_optional_tensors_and_scalars_reach_the_kernel(probe, arguments, expected):
    with opforge.trace() as calls:
        result, count = probe.reduce_rows(X, **arguments)

    assert result.tolist() == expected
    assert (count.item(), count.dtype) == (6, torch.int64)
    assert calls == [("reduce_rows", "probe", "vendor.cpu")]


@pytest.mark.parametrize("shape", [[2, 2], (4,), torch.Size([1, 4, 1]), [numpy.int64(4)]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_list_of_ints_shapes_the_output(probe, shape, dtype):
    index = torch.tensor([3, 0, 0, 2], dtype=torch.int32)

    result = probe.take(torch.arange(10, 14).to(dtype), index, shape)

    assert (result.shape, result.dtype) == (tuple(shape), dtype)
    assert result.flatten().tolist() == [13, 10, 10, 12]


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T, lambda t: t[:, ::2]])
def test_an_overwritten_view_changes_in_place(probe, view):
    whole, expected = torch.ones(3, 4), torch.ones(3, 4)
    change = torch.rand(view(whole).shape)
    view(expected).sub_(change / 2)

    assert probe.step(view(whole), change, 2) is None

    torch.testing.assert_close(whole, expected)


def test_overwriting_a_tensor_saved_for_backward_is_noticed(probe):
    weight, x = torch.ones(3), torch.ones(3, requires_grad=True)
    product = (weight * x).sum()
    probe.step(weight, torch.ones(3), 1)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_overwriting_needs_no_grad_and_distinct_elements(probe):
    parameter = torch.nn.Parameter(torch.ones(2, 3).T)
    with pytest.raises(opforge.Error, match="no_grad"):
        probe.step(parameter, torch.ones(3, 2), 1)
    with torch.no_grad():
        probe.step(parameter, torch.ones(3, 2), 1)
    assert parameter.count_nonzero() == 0

    with pytest.raises(opforge.Error, match="cannot be a broadcast view"):
        probe.step(torch.ones(1).expand(3), torch.ones(3), 1)


def test_an_overwritten_tensor_may_be_an_input_but_not_part_of_one(probe):
    weight = torch.ones(6)
    with pytest.raises(opforge.Error, match="weight is overwritten and overlaps change"):
        probe.step(weight[1:], weight[:-1], 1)

    probe.step(weight, weight, 2)

    assert weight.tolist() == [0.5] * 6


def test_a_tensor_whose_memory_was_freed_is_refused(probe):
    x = torch.ones(2, 3)
    x.untyped_storage().resize_(0)

    with pytest.raises(opforge.Error, match="the memory of x has been freed"):
        probe.reduce_rows(x)


def test_a_launch_only_scalar_is_no_part_of_the_key(probe):
    weight, change = torch.zeros(5), torch.ones(5)
    probe.step(weight, change, 1)
    misses = opforge.cache_info().misses

    probe.step(weight, change, 2)
    probe.step(weight, change, 4)

    assert weight.tolist() == [-1.75] * 5
    assert opforge.cache_info().misses == misses


def test_an_output_is_cut_to_the_size_that_the_data_gives(probe):
    assert probe.positives(torch.tensor([1.0, -1.0, 2.0])).tolist() == [1.0, 2.0]
    assert probe.positives(torch.tensor([-1.0, -1.0, -2.0])).shape == (0,)


def test_plan_state_and_workspace_serve_every_later_call(probe):
    for x in (torch.arange(12.0)[::2], torch.arange(12.0).flip(0)[::2]):
        with opforge.trace() as calls:
            assert torch.equal(probe.window_sum(x, 3), x.unfold(0, 3, 1).sum(1))
        assert ran(calls) == ["window_sum vendor.cpu"]


def test_a_plan_that_declines_passes_on_that_call_alone(probe):
    x = torch.ones(20)
    with opforge.trace() as calls:
        assert probe.window_sum(x, 13).tolist() == [13.0] * 8
        probe.window_sum(x, 12)

    assert ran(calls) == ["window_sum reference.torch", "window_sum vendor.cpu"]
    assert opforge.which(probe.window_sum, x, 13).rejected == {
        "vendor.cpu": "does not do windows of 13"
    }


def test_a_plan_that_fails_raises(probe):
    with pytest.raises(opforge.Error, match=r"plan of vendor\.cpu: cannot plan windows of 17"):
        probe.window_sum(torch.ones(20), 17)


def test_a_launch_that_fails_raises_and_is_not_tried_elsewhere(probe):
    weight = torch.zeros(2)

    with opforge.trace() as calls, pytest.raises(opforge.Error, match="count is -1"):
        probe.step(weight, torch.ones(2), -1)

    assert weight.tolist() == [1.0, 1.0]  # Applied once.
    assert calls == []


def test_an_exception_on_a_worker_thread_becomes_an_error(probe):
    x = torch.ones(1000)
    x[-1] = -1
    with pytest.raises(opforge.Error, match="a value is negative"):
        probe.checked_sqrt(x)


def test_reading_the_wrong_element_type_is_an_error(probe):
    with pytest.raises(opforge.Error, match="read index as int32, but it is int64"):
        probe.take(torch.ones(2), torch.tensor([1]), [1])


def test_a_saved_output_reaches_only_the_backward_rule(probe):
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)

    torch.testing.assert_close(probe.softmax(x), x.softmax(-1))
    assert torch.autograd.gradcheck(probe.softmax, x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.reduce_rows(X[0]), r"x must be \[rows, columns\]\n.*x=float32\[3\]"),
        (lambda p: p.reduce_rows(X.double()), r"x must be float32\n.*x=float64\[2, 3\]"),
        (lambda p: p.reduce_rows(X.to(torch.uint16)), r"x=uint16\[2, 3\]"),
        (lambda p: p.reduce_rows(X, mode="max"), r"mode='max'"),
        (lambda p: p.reduce_rows(X, mode=3), "mode must be str, not int"),
        (lambda p: p.reduce_rows(X, negate=1), "negate must be bool, not int"),
        (lambda p: p.reduce_rows(None), "x must be Tensor, not NoneType"),
        (lambda p: p.reduce_rows(X.numpy()), "x must be Tensor, not ndarray"),
        (lambda p: p.reduce_rows(X.to_sparse()), "x must be a dense tensor"),
        (lambda p: p.reduce_rows(X, torch.ones(2, device="meta")), r"on cpu, bias=.* on meta"),
        (lambda p: p.window_sum(X[0], 1.5), "width must be int, not float"),
        (lambda p: p.window_sum(X[0], 2**70), "does not fit in 64 bits"),
        (lambda p: p.window_sum(X[0], 9), "negative size -5"),
        (lambda p: p.take(X[0], X[0], [3]), "index must be int32 or int64"),
        (lambda p: p.take(X[0], X[0].int(), [3.0]), r"shape must be list\[int\]"),
    ],
)
def test_invalid_arguments_raise_and_show_what_was_received(probe, call, message):
    with pytest.raises(opforge.Error, match=message):
        call(probe)


def test_a_misspelt_operator_gets_the_nearest_name(probe):
    with pytest.raises(AttributeError, match="did you mean 'window_sum'"):
        probe.windowsum  # noqa: B018


def test_verify_handles_every_kind_of_contract():
    lines = cli("verify", PROBE, "--device", "cpu").stdout.splitlines()

    assert len(lines) == 12
    assert all(line.startswith("ok") for line in lines)
    assert "memory only" in lines[0]
