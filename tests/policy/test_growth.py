"""Implementations and programs that are older than an operator's last parameters."""

import math
import re

import pytest
import torch

import opforge
from opforge.project.model import open_project
from opforge.runtime import growth, registry
from support import edit, python, ran, write
from support.building import KERNEL, build
from support.docs import blocks
from support.growing import grow

X, Y = torch.tensor([1.0, 2.0]), torch.tensor([10.0, 20.0])
NEWER = [{"shift": 1.0}, {"shift": -0.0}, {"bias": Y}, {"step": 3}, {"limit": 5.0}]


def check_takes_only_defaults(ops, impl):
    # A launch-only value is in no plan's key, so try it both before and after its default.
    for newer in [
        {"step": 3},
        {},
        *NEWER,
        {"shift": 0, "bias": None, "step": 0, "limit": math.inf},
    ]:
        with opforge.trace() as calls:
            got = ops.scale_add(X, Y, 2.0, **newer)
        extra = sum(newer.get(name, 0) for name in ("shift", "bias", "step") if len(newer) == 1)
        assert torch.equal(got, (2 * X + Y + extra).clamp(max=newer.get("limit", math.inf)))
        if len(newer) == 1:
            reason = opforge.which(ops.scale_add, X, Y, **newer).rejected[impl]
            assert f"written without {next(iter(newer))}" in reason
        assert calls[0].impl == ("reference.torch" if len(newer) == 1 else impl)


def test_a_finished_library_takes_the_calls_that_it_was_written_for(scaffold):
    opforge.register("grown::scale_add", "vendor.old", build(scaffold).path, platform="cpu")
    ops = grown(scaffold)

    check_takes_only_defaults(ops, "vendor.old")
    with opforge.trace() as calls:  # By way of a copy.
        assert torch.equal(ops.scale_add(X[:1].expand(2), Y), 1 + Y)
    assert ran(calls) == ["scale_add vendor.old"]


def grown(project):
    grow(project)
    (project / "src/myops").rename(project / "src/grown")
    (project / "pyproject.toml").write_text('tool.opforge.package = "grown"')
    return opforge.load(project)


def test_a_plugins_source_is_given_only_the_arguments_that_it_reads(scaffold, tmp_path):
    source = tmp_path / "plugin/old.cc"
    lookalike = "struct Tile { int shift; };\nint shift(Tile args) { return args.shift; }\n"
    write(source.parent, {"old.cc": lookalike + (scaffold / KERNEL).read_text()})
    opforge.register("grown::scale_add", "vendor.old", source, platform="cpu")
    check_takes_only_defaults(grown(scaffold), "vendor.old")

    edit(source, "= args.alpha;", "= args.alpha + args.shift;")
    assert opforge.which(opforge.load(scaffold).scale_add, X, Y, shift=1.0).impl == "vendor.old"


def test_finding_a_sources_parameters_compiles_only_once(scaffold, capsys):
    opforge.register("grown::scale_add", "vendor.old", moved_kernel(scaffold), platform="cpu")
    grown(scaffold).scale_add(X, Y)
    assert "building" in capsys.readouterr().err

    assert opforge.which(opforge.load(scaffold).scale_add, X, Y, 2.0).impl == "vendor.old"
    assert "building" not in capsys.readouterr().err


def test_a_warm_cache_serves_a_plugins_source_without_a_compiler(scaffold):
    source = moved_kernel(scaffold)
    grow(scaffold)
    program = """
        import sys, torch, opforge
        opforge.register("myops::scale_add", "vendor.old", sys.argv[2], platform="cpu")
        op, x = opforge.load(sys.argv[1]).scale_add, torch.ones(1)
        plugin = op._opforge_binding.operator.implementations()[0]
        print(opforge.which(op, x, x, 2.0).impl, plugin.why_unavailable())
    """
    for env in {}, {"OPFORGE_BUILD": "never", "CXX": None, "PATH": str(scaffold)}:
        assert python(program, scaffold, source, env=env).stdout == "vendor.old None\n"


def moved_kernel(project):
    return (project / KERNEL).rename(project / "plugin.cc")


@pytest.mark.parametrize(
    "text",
    [
        "def scale_add(x, y, alpha): return alpha * x + y",
        "def scale_add(a, b, scale): return scale * a + b",
        "def scale_add(x, y, alpha=1.0, power=1): return (alpha * x + y) ** power",
        "def launch(x, y, alpha, out, power=1): out.copy_((alpha * x + y) ** power)",
        "def plan(x, y, alpha): pass\ndef launch(x, y, alpha, result): result.copy_(alpha * x + y)",
        "def plan(*args): _, _, _ = args\ndef scale_add(x, y, alpha): return alpha * x + y",
    ],
)
def test_python_takes_the_parameters_that_it_declares(scaffold, text):
    write(scaffold, {"src/myops/scale_add/portable_old.py": text})
    check_takes_only_defaults(grown(scaffold), "portable.old")


@pytest.mark.parametrize(
    "text",
    [
        "def scale_add(a, b, scale=1.0): return scale * a + b",
        "def scale_add(x, y, scale=0.5): return scale * x + y",
        "def launch(x, y, scale=1.0, out=None): out.copy_(scale * x + y)",
        "def plan(x, y, scale=None): return None if scale else 'has no scale'\n"
        "def scale_add(x, y, alpha): return alpha * x + y",
    ],
)
def test_a_file_in_the_folder_may_give_an_optional_parameter_another_name(scaffold, text):
    (scaffold / KERNEL).unlink()
    write(scaffold, {"src/myops/scale_add/portable_renamed.py": text})
    ops = opforge.load(scaffold)

    with opforge.trace() as calls:
        assert torch.equal(ops.scale_add(X, Y), X + Y)
        assert torch.equal(ops.scale_add(X, Y, 2.0), 2 * X + Y)
    assert ran(calls) == ["scale_add portable.renamed"] * 2


def test_a_reference_that_was_left_behind_gives_no_wrong_gradient(scaffold):
    edit(scaffold / "src/myops/scale_add/op.py", "= 1.0)", "= 1.0, shift: float = 0.0)")
    reference = registry.enrol(open_project(scaffold))["scale_add"].reference()

    assert torch.equal(reference(X, Y), X + Y)
    with pytest.raises(opforge.Error, match="written without shift"):
        reference(X, Y, shift=1.0)


def test_a_library_for_other_parameters_is_refused(scaffold):
    opforge.register("other::scale_add", "vendor.old", build(scaffold).path, platform="cpu")
    edit(scaffold / "src/myops/scale_add/op.py", "alpha: float = 1.0)", "alpha: float, more: int)")
    (scaffold / "src/myops").rename(scaffold / "src/other")
    (scaffold / "pyproject.toml").write_text('tool.opforge.package = "other"')

    with pytest.raises(opforge.Error, match="rebuild it"):
        opforge.load(scaffold).scale_add(X, Y, 1.0, 2)


def test_a_program_exported_before_the_parameters_were_added_runs(scaffold, tmp_path):
    (scaffold / KERNEL).unlink()
    (scaffold / "src/myops").rename(scaffold / "src/exported")
    (scaffold / "pyproject.toml").write_text('tool.opforge.package = "exported"')
    ops = opforge.load(scaffold)

    class Model(torch.nn.Module):
        def forward(self, x, y):
            return ops.scale_add(x, y, 3.0)

    torch.export.save(torch.export.export(Model(), (X, Y)), tmp_path / "model.pt2")
    grow(scaffold, "exported")
    program = """
        import sys, torch, opforge
        opforge.load(sys.argv[1])
        print(torch.export.load(sys.argv[2]).module()(torch.ones(2), torch.ones(2)).tolist())
    """
    assert python(program, scaffold, tmp_path / "model.pt2").stdout == "[4.0, 4.0]\n"


def test_every_library_operator_has_a_first_release_that_is_a_form_of_its_contract():
    for operator in registry.library().values():
        first = growth.first_released(operator.folder)

        assert first is not None, f"add {operator.name} to _FIRST_RELEASED in runtime/growth.py"
        assert first in growth.counts(operator.folder.contract), operator.name


def test_an_operator_follows_the_policy_of_the_one_whose_backward_pass_it_is(scaffold):
    files = {
        "slope/op.py": """
            from opforge import FLOATS, Tensor, operator
            @operator(dtypes=FLOATS, backward_of="scale_add")
            def slope(x: Tensor) -> Tensor:
                return x.like()
        """,
        "slope/reference.py": "def slope(x): return -x",
        "slope/portable_quick.py": "def slope(x): return -x",
    }
    write(scaffold / "src/myops", files)
    ops = opforge.load(scaffold)

    assert opforge.which(ops.slope, X).impl == "portable.quick"
    with opforge.policy(per_op={"scale_add": "reference"}):
        assert opforge.which(ops.slope, X).impl == "reference.torch"

    edit(scaffold / "src/myops/slope/op.py", '"scale_add"', '"scaleadd"')
    with pytest.raises(opforge.Error, match="did you mean 'scale_add'"):
        opforge.load(scaffold).slope(X)


def test_a_source_that_reads_values_by_position_gets_them_all(scaffold):
    (text,) = blocks("docs/abi.md", "c")
    text = re.sub('"scale_add.*"', "OPFORGE_SIGNATURE", text).replace("<opforge/abi.h>", '"op.h"')
    write(scaffold, {"raw.cc": text})
    opforge.register("raw::scale_add", "vendor.raw", scaffold / "raw.cc", platform="cpu")
    (scaffold / "src/myops").rename(scaffold / "src/raw")
    (scaffold / "pyproject.toml").write_text('tool.opforge.package = "raw"')

    with opforge.policy(prefer="vendor.raw", strict=True):
        assert torch.equal(opforge.load(scaffold).scale_add(X, Y, 2.0), 2 * X + Y)


def released_library(folder):
    """The manual's kernel, compiled when rms_norm had three parameters."""
    files = {
        "pyproject.toml": 'tool.opforge.package = "released"',
        "released/rms_norm/cpu.cc": blocks("docs/plugins.md", "cpp")[0],
        "released/rms_norm/op.py": """
            from opforge import FLOATS, Tensor, operator
            @operator(dtypes=FLOATS)
            def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
                return x.like()
        """,
    }
    return build(write(folder, files)).path


def released_function(x, weight, eps):
    return torch.rms_norm(x, weight.shape, weight, eps)


@pytest.mark.parametrize("form", ["library", "source", "function", "wrapper"])
def test_plugins_for_the_first_rms_norm_still_run(form, tmp_path):
    source = {
        "library": lambda: released_library(tmp_path),
        "source": lambda: write(tmp_path, {"a.cc": blocks("docs/plugins.md", "cpp")[0]}) / "a.cc",
        "function": lambda: released_function,
        "wrapper": lambda: lambda *args, **kwargs: released_function(*args, **kwargs),
    }[form]()
    opforge.register("rms_norm", "vendor.released", source, platform="cpu")

    with opforge.trace() as calls:
        torch.testing.assert_close(opforge.ops.rms_norm(X, Y, 0.5), released_function(X, Y, 0.5))
        got = opforge.ops.rms_norm(X, Y, 0.5, offset=1.0)
    torch.testing.assert_close(got, released_function(X, Y + 1, 0.5))
    assert [call.impl == "vendor.released" for call in calls] == [True, False]
    reason = opforge.which(opforge.ops.rms_norm, X, Y, offset=1.0).rejected["vendor.released"]
    assert reason == "was written without offset, so it takes only offset=0.0"
