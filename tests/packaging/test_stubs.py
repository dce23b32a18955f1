"""What mypy and editors know of operators."""

import ast
import inspect
import sys
import zipfile

import pytest

from opforge import ops
from opforge.packaging.stubs import STUB, is_current, stub_text
from opforge.project.model import open_library, open_project
from support import cli, edit, run, write
from support.building import answering
from support.wheels import build_wheel, unpack

EVERY_KIND = '''
    from opforge import DType, LaunchOnly, Overwritten, Seed, Tensor, float32, operator

    @operator(dtypes=[float32])
    def every(
        x: Tensor, many: Overwritten[list[Tensor]], bias: Tensor | None = None, *,
        sizes: list[int] = (), scales: list[float] | None = None, step: LaunchOnly[int] = 0,
        limit: float = float("inf"), mode: str = "a'b", to: DType = float32, seed: Seed = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Ends in a \\\\ and a "quote\\""""
'''
FRONT = """
    from somewhere import Group, DEFAULT
    def fronted(op, x: torch.Tensor, group: Group = DEFAULT, *, rows: list[int] | None = None): ...
"""


def test_the_librarys_stub_is_up_to_date():
    assert is_current(open_library()), "run: opforge stubs src/opforge/ops"


def test_the_librarys_stub_has_the_parameters_of_the_real_functions():
    stubbed = {}
    exec(stub_text(open_library()), stubbed)

    for name in stubbed["__all__"]:
        ours, real = (
            [
                (p.name, p.kind, p.default is p.empty)
                for p in inspect.signature(f).parameters.values()
            ]
            for f in (stubbed[name], getattr(ops, name))
        )
        assert ours == real, name


def test_an_output_that_only_the_backward_pass_gets_is_not_a_result():
    stubbed = {}
    exec(stub_text(open_library()), stubbed)

    assert len(open_library().operator("attention").contract.outputs) == 2
    assert stubbed["attention"].__annotations__["return"] is stubbed["Tensor"]


def test_every_kind_of_parameter_and_a_front_end(scaffold):
    fronted = (scaffold / "src/myops/scale_add/op.py").read_text().replace("scale_add", "fronted")
    files = {"every/op.py": EVERY_KIND, "fronted/op.py": fronted, "fronted/front.py": FRONT}
    write(scaffold / "src/myops", files)

    *_, every, fronted, _ = ast.parse(stub_text(open_project(scaffold))).body

    assert ast.unparse(every.args) == (
        "x: Tensor, many: Sequence[Tensor], bias: Tensor | None=None, *, sizes: Sequence[int]=..., "
        'scales: Sequence[float] | None=None, step: int=0, limit: float=..., mode: str="a\'b", '
        "to: torch.dtype=..., seed: Tensor | None=None"
    )
    assert ast.unparse(every.returns) == "tuple[Tensor, Tensor | None]"
    assert ast.get_docstring(every) == 'Ends in a \\ and a "quote"'
    assert ast.unparse(fronted.args) == (
        "x: torch.Tensor, group: Any=..., *, rows: list[int] | None=None"
    )


def test_builds_and_wheels_keep_the_stub_up_with_the_contract(scaffold):
    edit(answering(scaffold, answer="1") / "src/myops/scale_add/op.py", "= 1.0", "= 2.5")
    assert cli("stubs", scaffold, "--check", check=False).returncode == 1

    with zipfile.ZipFile(build_wheel(scaffold, platforms="cpu")) as wheel:
        assert b"alpha: float = 2.5" in wheel.read(f"myops/{STUB}")
    cli("build", scaffold, "--platform=cpu")
    assert is_current(open_project(scaffold))


def test_an_older_project_is_told_what_to_import(scaffold):
    (scaffold / "src/myops" / STUB).unlink()
    (scaffold / "src/myops/__init__.py").write_text("import opforge\nopforge.export(__name__)")

    assert "from ._operators import *" in cli("stubs", scaffold).stdout
    assert is_current(open_project(scaffold))


@pytest.mark.slow
def test_mypy_knows_an_installed_projects_operators_and_the_librarys(scaffold, tmp_path):
    site = unpack(build_wheel(answering(scaffold, answer="1"), platforms="cpu"), tmp_path / "site")
    program = """
        import myops
        from opforge import ops
        from torch import Tensor

        def use(x: Tensor) -> Tensor:
            myops.scale_add(x, x, alpha="two")
            myops.scale_sub(x, x)
            ops.rms_norm(x, x, epsilon=1.0)
            return ops.rms_norm(myops.scale_add(x, x, alpha=2.0), x)
    """
    # Reading PyTorch's own types, and our internals, would take mypy half a minute.
    settings = """
        [mypy]
        strict = True
        follow_imports = skip
        [mypy-myops.*,opforge.ops,opforge.ops._operators]
        follow_imports = normal
        [mypy-opforge.ops._operators]
        follow_imports_for_stubs = False
        [mypy-torch.*]
        follow_imports_for_stubs = True
    """
    folder = write(tmp_path / "user", {"use.py": program, "mypy.ini": settings})

    done = run(
        sys.executable, "-m", "mypy", "use.py", cwd=folder, env={"PYTHONPATH": site}, check=False
    )

    errors = [line for line in done.stdout.splitlines() if ": error: " in line]
    assert [(line.split(":")[1], line.split()[-1]) for line in errors] == [
        ("6", "[arg-type]"),
        ("7", "[attr-defined]"),
        ("8", "[call-arg]"),
    ], done.stdout
