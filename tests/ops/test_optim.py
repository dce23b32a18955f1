"""The multi-tensor operators, against PyTorch's own."""

import pytest
import torch

import opforge
from opforge import ops
from support.docs import blocks

close = torch.testing.assert_close


def many(device, dtype=torch.float32):
    """More than one GPU launch takes, among them empty, misaligned and channels-last tensors."""
    sizes = [index * 37 % 300 for index in range(400)] + [70001]
    tensors = [
        torch.randn(size + 1, device=device, dtype=dtype)[size % 2 :][:size] for size in sizes
    ]
    image = torch.randn(2, 3, 4, 5, device=device, dtype=dtype)
    return [*tensors, image.to(memory_format=torch.channels_last)]


def zeros(tensors):
    return [torch.zeros_like(tensor) for tensor in tensors]


def test_adamw_follows_pytorchs_optimizer_with_one_plan(device):
    params, grads = many(device), many(device)
    theirs, means, squares = [param.clone() for param in params], zeros(params), zeros(params)
    optimizer = torch.optim.AdamW(theirs, betas=(0.8, 0.95), weight_decay=0.1)
    misses = opforge.cache_info().misses

    for step in range(1, 5):
        for param, grad in zip(theirs, grads, strict=True):
            param.grad = grad.normal_()
        optimizer.param_groups[0]["lr"] = 0.1 / step
        optimizer.step()
        ops.adamw(params, grads, means, squares, step, 0.1 / step, 0.8, 0.95, weight_decay=0.1)

    close(params, theirs)
    close(squares, [optimizer.state[param]["exp_avg_sq"] for param in theirs])
    assert opforge.cache_info().misses == misses + 1


@pytest.mark.slow
def test_a_schedule_does_not_recompile(device):
    def update(params, grads, means, squares, step, lr):
        norm, _ = ops.multi_tensor_l2norm(grads)
        ops.multi_tensor_scale(grads, 1 / norm)
        ops.adamw(params, grads, means, squares, step, lr)

    params = [torch.randn(size, device=device) for size in (5, 64)]
    state = [params, [torch.randn_like(param) for param in params], zeros(params), zeros(params)]
    eager = [[tensor.clone() for tensor in tensors] for tensors in state]
    compiled = torch.compile(update, fullgraph=True)

    for step in range(1, 7):
        # Dynamo makes a number symbolic when it sees a second value.
        with torch._dynamo.config.patch(error_on_recompile=step > 2):
            compiled(*state, step, 0.1 / step)
        update(*eager, step, 0.1 / step)

    close(state, eager)


def test_autograd_sees_that_the_parameters_changed():
    param = torch.randn(4, requires_grad=True)
    loss, state = param.square().sum(), [[torch.ones(4)] for _ in range(3)]

    with pytest.raises(opforge.Error, match=r"torch\.no_grad\(\)"):
        ops.adamw([param], *state, 1)
    with torch.no_grad():
        ops.adamw([param], *state, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": 0}, "step counts from 1"),
        ({"beta2": 1.0}, r"each beta must be in \[0, 1\)"),
        ({"grads": [torch.ones(2)]}, "grads must have a tensor for each of params"),
        (
            {"grads": [torch.ones(2), torch.ones(3)]},
            r"grads\[1\] must have the shape of params\[1\]",
        ),
        ({"exp_avgs": [torch.ones(2), torch.ones(2).half()]}, "exp_avgs must have one dtype"),
        ({"params": [torch.ones(2), torch.ones(1).expand(2)]}, "cannot be a broadcast view"),
        ({"params": list(torch.ones(3).unfold(0, 2, 1))}, r"params\[0\] .* overlaps params\[1\]"),
    ],
)
def test_adamw_refuses(changes, message):
    names = ("params", "grads", "exp_avgs", "exp_avg_sqs")
    arguments = {name: [torch.ones(2), torch.ones(2)] for name in names}

    with pytest.raises(opforge.Error, match=message):
        ops.adamw(**arguments | {"step": 1} | changes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norms_of_many_tensors(device, dtype):
    tensors = many(device, dtype)
    exact = torch.stack([tensor.double().norm() for tensor in tensors])

    norm, norms = ops.multi_tensor_l2norm(tensors, per_tensor=True)

    close((norm, norms), (exact.norm().float(), exact.float()))
    assert ops.multi_tensor_l2norm(tensors) == (norm, None)


def test_scaling_reports_a_result_that_overflows_its_own_dtype(device):
    tensors = many(device, torch.float16)
    expected = [tensor * 4 for tensor in tensors]
    four, found_inf = torch.tensor(4.0, device=device), torch.zeros((), device=device)

    ops.multi_tensor_scale(tensors, four, found_inf)

    close(tensors, expected)
    assert found_inf == 0
    tensors[301][-1] = 20000
    ops.multi_tensor_scale(tensors, four, found_inf)
    assert found_inf == 1


def test_the_manuals_example():
    names = {}

    exec(blocks("docs/operators/optim.md", "python")[0], names)

    assert all(square.all() for square in names["exp_avg_sqs"])
