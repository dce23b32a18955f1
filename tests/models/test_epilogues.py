"""SwiGLU in the epilogues of an MLP's products, and several products in one launch.

The kernels are for Hopper and large sizes. Here every size uses their operators, and on the CPU
their composed implementations run.
"""

import copy

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opforge
from opforge.errors import BuildError
from opforge.frameworks import package
from opforge.models.projections import epilogues, sums
from support.gpus import is_hopper
from support.models import batch, compare, pair, step

FUSED = ["linear_swiglu", "multi_matmul", "swiglu_linear_backward"]


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(epilogues, "MIN_TOKENS", 0)
    monkeypatch.setattr(sums, "MIN_BUSY", 0)


@pytest.fixture
def fused(at_any_size, monkeypatch):
    """Gives those of the operators that have run."""
    monkeypatch.setattr(epilogues, "have_kernels", lambda *_: True)
    monkeypatch.setattr(sums, "tiles_at_once", lambda *_: 1)
    with opforge.trace() as calls:
        yield lambda: sorted({call.op for call in calls} & set(FUSED))


def train(model):
    return step(model, batch() | {"use_cache": False})


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
def test_training_matches_the_stock_model(checkpointing, fused):
    stock, fast = pair()
    if checkpointing:
        fast.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    compare(train, stock, fast)
    assert fused() == FUSED


@pytest.mark.parametrize("input_gradient", [False, True])
def test_a_checkpoint_whose_two_passes_choose_differently(input_gradient, fused):
    def counted_forward(model):
        x = torch.linspace(-1, 1, 160).view(5, 32).requires_grad_(input_gradient)
        mlp = model.model.layers[0].mlp
        with FlopCounterMode(display=False):
            out = checkpoint(mlp, x, use_reentrant=False)
        out.square().sum().backward()
        return {name: each.grad for name, each in mlp.named_parameters()}

    compare(counted_forward, *pair())


@pytest.mark.parametrize(
    ("named", "expected"),
    [("linear_swiglu", FUSED), ("swiglu", ["multi_matmul"]), ("swiglu_backward", ["multi_matmul"])],
)
def test_only_a_policy_for_swiglu_itself_keeps_it_apart(named, expected, fused):
    with opforge.policy(per_op={named: ["vendor", "portable"]}):
        train(pair()[1])
    assert fused() == expected


def test_a_kernel_that_cannot_be_built_is_reported_and_done_without(monkeypatch, caplog):
    def fail(*_):
        raise BuildError("cannot build it")

    monkeypatch.setattr(package, "which", fail)
    assert not epilogues.have_kernels.__wrapped__(torch.device("cpu"), torch.bfloat16, b"")
    assert caplog.messages == ["going on without linear_swiglu: cannot build it"]


def test_second_derivatives(fused):
    def penalised(model):
        x = torch.linspace(-1, 1, 160).view(5, 32).requires_grad_()
        mlp = model.model.layers[0].mlp
        (slope,) = torch.autograd.grad(mlp(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return {name: each.grad for name, each in mlp.named_parameters()}

    compare(penalised, *pair())
    assert "linear_swiglu" in fused()


@pytest.mark.parametrize(
    ("settings", "frozen", "expected"),
    [
        ({"mlp_bias": True}, "nothing", FUSED[1:]),
        ({}, "up_proj", FUSED[1:]),
        ({}, "down_proj", ["multi_matmul"]),
        ({"hidden_act": "gelu"}, "nothing", ["multi_matmul"]),
    ],
)
def test_other_mlps_use_what_fits(settings, frozen, expected, fused):
    models = pair(**settings)
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(frozen not in name)
    compare(train, *models)
    assert fused() == expected


def test_swiglus_result_is_not_kept(fused, monkeypatch):
    storages, linear_swiglu = [], opforge.ops.linear_swiglu

    def watched(*args):
        outs = linear_swiglu(*args)
        storages.extend(StorageWeakRef(each.untyped_storage()) for each in outs)
        return outs

    monkeypatch.setattr(opforge.ops, "linear_swiglu", watched)
    out = pair()[1].model.layers[0].mlp(torch.randn(5, 32, requires_grad=True))
    assert out.requires_grad and [each.expired() for each in storages] == [True, False, False]


@pytest.mark.parametrize(
    ("tokens", "width", "expected"),
    [
        (8192, 512, True),
        (8448, 512, True),
        (8456, 512, False),
        (4096, 512, False),
        (8192, 508, False),
    ],
)
def test_one_launch_only_if_its_tiles_fill_the_device(tokens, width, expected, monkeypatch):
    monkeypatch.setattr(sums, "tiles_at_once", lambda *_: 66)
    a, b = torch.randn(tokens, 8), torch.randn(8, width)

    with opforge.trace() as calls:
        torch.testing.assert_close(sums.one([(a, b), (a, b)]), 2 * a @ b)
        sums.one([(a, b)])

    assert [call.op for call in calls] == ["multi_matmul"] * expected


def test_a_dispatch_mode_sees_pytorchs_own_products(fused):
    with FlopCounterMode(display=False):
        train(pair()[1])
    assert fused() == []


@pytest.mark.parametrize("autocast", [False, True])
def test_only_hopper_uses_them_and_as_accurately_as_the_stock_model(autocast, device, at_any_size):
    stock, fast = pair("llama", device)
    exact = step(copy.deepcopy(stock), batch(device))

    def error(model):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = (model if autocast else model.bfloat16())(**batch(device)).loss
        loss.backward()
        return sum((each.grad - exact[name]).norm() for name, each in model.named_parameters())

    with opforge.trace() as calls:
        assert error(fast) < 1.5 * error(stock)
    assert {call.op for call in calls} & set(FUSED) == (set(FUSED) if is_hopper(device) else set())
