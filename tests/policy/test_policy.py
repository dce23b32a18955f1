import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opforge
from opforge import ops
from support import ran

X, WEIGHT = torch.randn(2, 8), torch.randn(8)


def runs(x=X):
    with opforge.trace() as calls:
        ops.rms_norm(x, WEIGHT.to(x))
    (call,) = calls
    return call.impl


@pytest.fixture
def portable():
    """A third kind for the CPU, where Triton does not run."""
    opforge.register(
        "rms_norm", "portable.plain", lambda x, w, eps: torch.rms_norm(x, w.shape, w, eps)
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "vendor.cpu"),
        ({"prefer": "portable"}, "portable.plain"),
        ({"prefer": " Reference "}, "reference.torch"),
        ({"prefer": "vendor.cuda"}, "vendor.cpu"),
        ({"prefer": ["portable.triton", "reference"]}, "reference.torch"),
        ({"per_op": {"rms_norm": ["reference", "vendor"]}, "prefer": "vendor"}, "reference.torch"),
        ({"per_op": {"OPFORGE::RMS_NORM": "portable | vendor"}}, "portable.plain"),
        ({"per_op": {"rope_matrix": "reference"}}, "vendor.cpu"),
        ({"deny": ["cpu"]}, "portable.plain"),
        ({"deny": "CPU, portable.plain"}, "reference.torch"),
        ({"deny": ["cuda"]}, "vendor.cpu"),
        ({"allow": ["cuda"]}, "portable.plain"),
        ({"allow": ["cuda", "reference.torch"]}, "reference.torch"),
        ({"allow": ["cpu"], "deny": ["cpu"]}, "portable.plain"),
        ({"strict": True}, "vendor.cpu"),
        ({"strict": True, "prefer": "reference"}, "reference.torch"),
    ],
)
def test_the_policy_decides_and_which_agrees(portable, settings, expected):
    with opforge.policy(**settings):
        assert runs() == opforge.which(ops.rms_norm, X, WEIGHT).impl == expected
    assert runs() == "vendor.cpu"


def test_blocks_nest_and_keep_what_they_do_not_set(portable):
    with opforge.policy(deny="cpu", per_op={"rope_matrix": "reference"}):
        with opforge.policy(per_op={"rms_norm": "vendor|reference"}):
            assert runs() == "reference.torch"
            eye = torch.eye(8)
            assert (
                opforge.which(ops.rope_matrix, eye[None, None], eye, eye, eye).impl
                == "reference.torch"
            )
            with opforge.policy(deny=[]):
                assert runs() == "vendor.cpu"
        assert runs() == "portable.plain"


def test_strict_raises_with_every_reason():
    assert runs(X.double()) == "reference.torch"

    with opforge.policy(strict=True), pytest.raises(opforge.Error) as raised:
        runs(X.double())

    for line in (
        "its first choice, vendor, cannot take this call",
        "x=float64[2, 8]",
        "vendor.cpu: has no float64 variant",
        "vendor.cuda: runs on cuda, and the tensors are on cpu",
        "reference.torch: is not the first choice, and the policy is strict",
    ):
        assert line in str(raised.value)


def test_what_an_operators_order_leaves_out_never_runs():
    with opforge.policy(per_op={"rms_norm": ["vendor"]}):
        assert opforge.which(ops.rms_norm, X.double(), WEIGHT.double()).impl is None
        with pytest.raises(opforge.Error, match=r"reference\.torch: is not in the policy's order"):
            runs(X.double())


def test_which_gives_a_reason_for_every_loser(portable):
    with opforge.policy(deny="cpu"):
        choice = opforge.which(ops.rms_norm, X, weight=WEIGHT, eps=0.1)

    assert choice.impl == "portable.plain"
    assert (
        choice.rejected.items()
        >= {
            "vendor.cpu": "the policy denies cpu",
            "vendor.cuda": "runs on cuda, and the tensors are on cpu",
            "portable.triton": "needs an accelerator, and the tensors are on cpu",
            "reference.torch": "ranks after portable.plain",
        }.items()
    )


def test_a_fallback_is_logged_once_for_each_reason_and_affects_that_call_only(probe, caplog):
    for rows in (1, 2, 3):
        assert runs(torch.randn(rows, 8).double()) == "reference.torch"
        assert runs(torch.randn(rows, 8)) == "vendor.cpu"
        probe.window_sum(torch.ones(20 + rows), 13)
        with opforge.policy(prefer="reference"):  # Asked for, so no fallback.
            runs(torch.randn(rows, 8))

    assert caplog.messages == [
        "opforge: rms_norm runs its reference (vendor.cpu: has no float64 variant)",
        "opforge: window_sum runs its reference (vendor.cpu: does not do windows of 13)",
    ]


def test_reasons_that_quote_sizes_cannot_flood_the_log(caplog):
    opforge.register("rms_norm", "vendor.cpu", print, platform="cpu", plan=lambda x, *_: f"{x}")
    for rows in range(100):
        runs(torch.ones(rows, 8))

    assert len(caplog.messages) == 32 and "further reasons" in caplog.messages[-1]


def test_an_exception_in_an_implementation_is_raised_as_it_is():
    opforge.register("rms_norm", "vendor.faulty", lambda *_: 1 / 0, platform="cpu")

    with pytest.raises(ZeroDivisionError):
        runs()


def test_an_implementation_that_breaks_the_contract_is_caught():
    opforge.register("rms_norm", "vendor.faulty", lambda x, *_: x.double(), platform="cpu")

    with pytest.raises(opforge.Error, match=r"needs: float32\[2, 8\]\n  found: float64\[2, 8\]"):
        runs()


def test_a_policy_is_local_to_its_thread():
    both_inside = threading.Barrier(2)

    def work(kind):
        with opforge.policy(prefer=kind):
            both_inside.wait()
            impl = runs()
            both_inside.wait()
        return impl

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, ["reference", "vendor"])) == ["reference.torch", "vendor.cpu"]


def test_a_policy_is_local_to_its_task():
    async def work(kind):
        with opforge.policy(prefer=kind):
            await asyncio.sleep(0)
            return runs()

    async def both():
        return await asyncio.gather(work("reference"), work("vendor"))

    assert asyncio.run(both()) == ["reference.torch", "vendor.cpu"]
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize(
    "settings", [{"prefer": "reference"}, {"per_op": {"rms_norm": "reference"}}]
)
def test_a_backward_pass_inherits_policy_and_trace_on_any_thread(device, settings):
    x = X.to(device).detach().requires_grad_()
    with opforge.trace() as calls, opforge.policy(**settings):
        loss = ops.rms_norm(x, WEIGHT.to(device)).sum()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()

    assert ran(calls) == ["rms_norm reference.torch", "rms_norm_backward reference.torch"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_recomputation_follows_the_block(device, reentrant):
    x, weight = X.to(device).detach().requires_grad_(), WEIGHT.to(device)

    with opforge.trace() as calls, opforge.policy(prefer="reference"):
        checkpoint(ops.rms_norm, x, weight, use_reentrant=reentrant).sum().backward()

    assert ran(calls) == ["rms_norm reference.torch"] * 2 + ["rms_norm_backward reference.torch"]
    assert torch.autograd.is_multithreading_enabled()


def test_traces_nest_and_one_round_backward_alone_sees_it():
    with opforge.trace() as outer:
        with opforge.trace() as forward:
            loss = ops.rms_norm(X.clone().requires_grad_(), WEIGHT).sum()
        with opforge.trace() as backward:
            loss.backward()

    assert ran(outer) == ran(forward) == ["rms_norm vendor.cpu", "rms_norm_backward vendor.cpu"]
    assert ran(backward) == ["rms_norm_backward vendor.cpu"]


@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiled_code_follows_the_policy_of_each_run_without_recompiling(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: ops.rms_norm(x, w), backend="aot_eager", fullgraph=True)
    x, weight = X.to(device).detach().requires_grad_(), WEIGHT.to(device)

    for kind, impl in ("reference", "reference.torch"), ("vendor", f"vendor.{device}"):
        with opforge.trace() as calls, opforge.policy(prefer=kind):
            compiled(x, weight).sum().backward()
        assert ran(calls) == [f"rms_norm {impl}", f"rms_norm_backward {impl}"]

    with opforge.policy(prefer="reference"):
        loss = compiled(x, weight).sum()
    with opforge.trace() as calls:
        loss.backward()
    assert ran(calls) == [f"rms_norm_backward vendor.{device}"]


@pytest.mark.parametrize("settings", [{"strict": True}, {"deny": "reference.torch"}])
def test_a_policy_that_rules_out_the_reference_does_so_for_derivatives_too(probe, settings):
    with opforge.policy(**settings):
        with pytest.raises(opforge.Error, match="no backward rule for x but through its reference"):
            probe.window_sum(torch.ones(5, requires_grad=True), 2).sum().backward()
        with pytest.raises(opforge.Error, match="no forward-mode derivative but"):
            torch.func.jvp(ops.rms_norm, (X, WEIGHT), (X, WEIGHT))


def test_pinning_a_forward_only_plugin_leaves_a_backward_pass():
    opforge.register("rms_norm", "vendor.forward", lambda x, *_: x, platform="cpu")

    with opforge.trace() as calls, opforge.policy(per_op={"rms_norm": "vendor.forward"}):
        ops.rms_norm(X.clone().requires_grad_(), WEIGHT).sum().backward()

    assert ran(calls) == ["rms_norm vendor.forward", "rms_norm_backward vendor.cpu"]
