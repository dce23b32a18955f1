"""Whatever observes or captures a call sees the registered operator."""

import io
import shutil

import numpy
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import opforge
from opforge import ops
from support import edit, python, ran


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8))

    def forward(self, x):
        return ops.rms_norm(x, self.weight, eps=0.25)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_opcheck_of_the_library(device):
    def make(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    for op, args in (
        (torch.ops.opforge.rms_norm, (make(4, 8).T, make(4))),
        (torch.ops.opforge.rope_matrix, (make(2, 3, 5, 4), make(4, 4), make(5, 4), make(5, 4))),
    ):
        args = [arg.detach().requires_grad_() for arg in args]
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_opcheck_of_every_kind_of_contract(probe):
    x, index = torch.randn(6), torch.tensor([0, 5], dtype=torch.int32)
    for name, args in {
        "reduce_rows": (torch.randn(2, 3, requires_grad=True), None, "mean", True),
        "take": (x, index, [1, 2]),
        "step": (x.clone(), x, 2),
        "positives": (x,),
        "window_sum": (x, 2),
    }.items():
        op = getattr(torch.ops.probe, name)
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_size(device):
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def block(x, weight, matrix, table):
        return ops.rope_matrix(ops.rms_norm(x, weight), matrix, table, table)

    for shape in [(2, 3, 5, 8), (4, 7, 6, 16), (9, 2, 11, 4)]:
        x = torch.randn(shape, device=device, requires_grad=True)
        others = [torch.randn(s, device=device) for s in (shape[3:], shape[3:] * 2, shape[2:])]
        with opforge.trace() as calls:
            got = block(x, *others)
        expected = block.__wrapped__(x, *others)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, expected)))
        assert ran(calls) == [f"rms_norm vendor.{device}", f"rope_matrix vendor.{device}"]


def test_compiled_code_overwrites_and_cuts(probe):
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def program(weight, count):
        probe.step(weight, torch.ones_like(weight), count)
        return probe.positives(weight) * 2, probe.softmax(weight)

    weight = torch.tensor([0.25, 2.0, 3.0])
    # Later, fullgraph implies it.
    older = {"capture_dynamic_output_shape_ops": True} if torch.__version__ < "2.11" else {}
    with torch._dynamo.config.patch(older):
        kept, shares = program(weight, 2)

    assert kept.tolist() == [3.0, 5.0] and weight.tolist() == [-0.25, 1.5, 2.5]
    torch.testing.assert_close(shares, weight.softmax(0))


def test_inductor_can_make_the_very_first_call(device):
    program = """
        import sys
        from opforge import ops
        import torch

        compiled = torch.compile(lambda x, w: ops.rms_norm(x, w), fullgraph=True, dynamic=True)
        for rows, hidden in (3, 8), (5, 16):
            x = torch.randn(rows, hidden, device=sys.argv[1], requires_grad=True)
            w = x[0].detach().clone().requires_grad_()
            got, expected = compiled(x, w), torch.nn.functional.rms_norm(x, (hidden,), w, 1e-6)
            torch.testing.assert_close(got, expected)
            gradients = [torch.autograd.grad(y.sum(), (x, w)) for y in (got, expected)]
            torch.testing.assert_close(*gradients)
        print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    """
    assert python(program, device).stdout == "1\n"


def test_a_broken_contract_is_reported_under_compile():
    compiled = torch.compile(lambda x, w: ops.rms_norm(x, w), backend="eager", dynamic=True)

    with pytest.raises(Exception, match=r"weight must be \[hidden\]"):
        compiled(torch.ones(3, 8), torch.ones(5))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_operator_and_its_dynamic_size(strict):
    model, saved = Norm(), io.BytesIO()
    shapes = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(model, (torch.randn(3, 8),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, saved)

    x = torch.randn(11, 8)
    assert "opforge.rms_norm" in program.graph_module.code
    torch.testing.assert_close(torch.export.load(saved).module()(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "capture",
    [torch.jit.trace, lambda m, x: make_fx(m)(x), lambda m, x: torch.fx.symbolic_trace(m)],
    ids=["jit.trace", "make_fx", "symbolic_trace"],
)
def test_a_tracer_records_the_call_and_not_its_result(capture):
    model, x = Norm().requires_grad_(False), torch.randn(3, 8)

    torch.testing.assert_close(capture(model, torch.randn(3, 8))(x), model(x))


def test_modes_subclasses_and_the_profiler_see_the_call():
    seen, x = [], torch.randn(8)

    def watch(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        return function(*args, **kwargs or {})

    for base, hook in (
        (TorchDispatchMode, "__torch_dispatch__"),
        (TorchFunctionMode, "__torch_function__"),
    ):
        with type("Watcher", (base,), {hook: watch})():
            ops.rms_norm(x, x)
        assert seen[-1] == "opforge.rms_norm.default"
        seen.clear()

    class Tagged(torch.Tensor):
        pass

    assert type(ops.rms_norm(x.as_subclass(Tagged), x)) is Tagged
    torch.testing.assert_close(ops.rms_norm(TwoTensor(x, -x), x).b, ops.rms_norm(-x, x))
    assert ops.rms_norm(x.to("meta"), x.to("meta")).is_meta
    with torch.profiler.profile() as profile:
        ops.rms_norm(x, x)
    assert "opforge::rms_norm" in [event.name for event in profile.events()]


def test_two_projects_of_one_name_stay_apart_when_compiled(scaffold, tmp_path):
    twin = shutil.copytree(scaffold, tmp_path / "twin")
    edit(twin / "src/myops/scale_add/cpu.cc", "+ y[i]", "- y[i]")
    one, other = opforge.load(scaffold), opforge.load(twin)

    both = torch.compile(
        lambda x: (one.scale_add(x, x), other.scale_add(x, x)), backend="eager", fullgraph=True
    )

    assert [result.item() for result in both(torch.ones(1))] == [2, 0]


def test_a_compiled_jvp_keeps_the_operators_tangent():
    x, weight = torch.randn(2, 8)

    def tangent(t):
        return torch.func.jvp(lambda u: u + ops.rms_norm(u, weight), (t,), (weight,))[1]

    torch.testing.assert_close(torch.compile(tangent, backend="aot_eager")(x), tangent(x))


def test_numpys_numbers_work_when_compiled(probe):
    x, eps, width = torch.randn(8), 1 / numpy.sqrt(4), numpy.int64(3)

    def program(t):
        return probe.window_sum(ops.rms_norm(t, t, eps), width)

    torch.testing.assert_close(torch.compile(program, backend="aot_eager")(x), program(x))
