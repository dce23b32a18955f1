"""Which implementation runs under MindSpore: policies, plugins and the plan cache."""

import mindspore as ms
import numpy as np
import pytest
from modes import as_numpy, close, compiled_modes, every_mode, normal, run
from operators import TESTS, extras, library, probe, rms_norm

import opforge
import opforge.mindspore
from opforge.runtime import _caller, registry


def test_the_plan_cache_counts_and_bounds_its_calls():
    capacity, inputs = opforge.cache_info().capacity, [ms.ops.ones(n) for n in range(1, 5)]
    _caller.resize_cache(3)
    try:
        before = opforge.cache_info()
        for x in (*inputs, inputs[-1]):
            as_numpy(library.rms_norm(x, x))
        after = opforge.cache_info()
    finally:
        _caller.resize_cache(capacity)

    # An eager call is looked up when it is made, and again when MindSpore launches it.
    assert after == (before.hits + 2, before.misses + 8, 3, 3)


@every_mode
def test_a_missing_or_declining_kernel_raises(mode):
    def no_kernel(x):
        return probe.softmax(x)

    def declined(x):
        return probe.window_sum(x, 13)

    with pytest.raises(opforge.Error, match=r"reference\.torch: is written for PyTorch"):
        run(mode, no_kernel, normal(30))
    with pytest.raises(opforge.Error, match=r"vendor\.cpu: does not do windows of 13"):
        run(mode, declined, normal(30))


@every_mode
def test_the_policy_applies(mode):
    def forward(x):
        return library.rms_norm(x, x)

    def differentiated(x):
        return library.rms_norm(x, x)

    x = normal(8)
    with opforge.policy(deny=["cpu"]), pytest.raises(opforge.Error, match="policy denies cpu"):
        run(mode, forward, x)
    close(run(mode, forward, x), rms_norm(x, x))
    no_backward = opforge.policy(per_op={"rms_norm_backward": ["reference"]})
    with no_backward, pytest.raises(opforge.Error, match="rms_norm_backward: no implementation"):
        run(mode, ms.grad(differentiated), x)


@compiled_modes
def test_the_policy_applies_in_a_branch(mode):
    def branching(x):
        if x.sum() > 0:
            return library.rms_norm(x, x)
        return x

    with opforge.policy(deny=["cpu"]), pytest.raises(opforge.Error, match="policy denies cpu"):
        run(mode, branching, normal(8))


def test_trace_and_which_say_what_runs():
    x = ms.Tensor(normal(8))
    with opforge.trace() as calls:
        ms.grad(library.rms_norm)(x, x)
    assert [(call.op, call.impl) for call in calls] == [
        ("rms_norm", "vendor.cpu"),
        ("rms_norm_backward", "vendor.cpu"),
    ]
    choice = opforge.which(library.rms_norm, x, weight=x)
    assert choice.impl == "vendor.cpu"
    assert choice.rejected["reference.torch"] == "is written for PyTorch"


def test_a_registered_kernel_takes_over_from_the_next_call(tmp_path):
    own = (TESTS / "projects/probe/src/probe/positives/cpu.cc").read_text()
    (tmp_path / "negatives.cc").write_text(own.replace("value > 0", "value < 0"))
    x = ms.Tensor(np.float32([1, -2, 3]))
    close(as_numpy(probe.positives(x)), [1, 3])
    opforge.register("probe::positives", "vendor.other", tmp_path / "negatives.cc", platform="cpu")
    close(as_numpy(probe.positives(x)), [-2])


@every_mode
def test_a_kernel_takes_only_the_calls_that_it_has_parameters_for(mode, tmp_path):
    (tmp_path / "older.cc").write_text("""
        #include "op.h"
        struct Older {
          Status launch(const Args& args, const Context&) const {
            for (int i = 0; i < args.x.numel(); ++i) args.out.data<double>()[i] = 7;
            return ok;
          }
        };
        OPFORGE_KERNEL(Older)
    """)
    opforge.register("extras::affine", "vendor.older", tmp_path / "older.cc", platform="cpu")
    x = np.float64([1, 2])

    def calls(x):
        return extras.affine(x, x, 3.0), extras.affine(x, x), extras.affine(x, x, 2.0)

    try:
        close(np.stack(run(mode, calls, x)), [4 * x, [7, 7], 3 * x])
    finally:
        registry.additions.pop()
