"""A LaunchOnly number that changes between the runs of a compiled function."""

import pytest
import torch

import opforge
from support import write

SOURCES = {
    "pyproject.toml": '[project]\nname = "varying"\nversion = "1"\n[tool.opforge]\n',
    "src/varying/__init__.py": "",
    "src/varying/scaled/op.py": """
        from opforge import FLOATS, LaunchOnly, Tensor, operator

        @operator(dtypes=FLOATS)
        def scaled(x: Tensor, y: Tensor, scale: LaunchOnly[float], step: LaunchOnly[int]) -> Tensor:
            return x.like()

        @scaled.backward("x")
        def by_the_operator(ops, grad, scale):
            return ops.scaled(grad, grad * 0, scale, 0)

        @scaled.backward("y")
        def by_branching(grad, scale):
            return grad * scale if scale > 0 else grad * 0
        """,
    "src/varying/scaled/reference.py": """
        def scaled(x, y, scale, step):
            return x * scale + y * max(scale, 0) + step
        """,
}


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    return opforge.load(write(tmp_path_factory.mktemp("varying"), SOURCES)).scaled


@pytest.mark.parametrize("mode", ["training", "inference", "autocast"])
def test_new_values_reach_the_call_and_its_rules_without_recompiling(scaled, mode):
    def forward(x, y, scale, step):
        with torch.autocast("cpu", enabled=mode == "autocast"):
            return scaled(x, y.bfloat16() if mode == "autocast" else y, scale, step)

    torch.compiler.reset()
    compiled = torch.compile(forward, backend="aot_eager", fullgraph=True)
    for step, scale in enumerate([0.5, 1.5, 2.5, 0.1, -3.0], start=2):
        x, y = (torch.ones(3, requires_grad=mode == "training") for _ in range(2))
        # Dynamo makes a number symbolic at its second value, and a rule branches on the last.
        stance = "fail_on_recompile" if scale in (2.5, 0.1) else "default"
        with torch.compiler.set_stance(stance), torch.inference_mode(mode == "inference"):
            out = compiled(x, y, scale, step)
            assert torch.equal(out, forward(x, y, scale, step))
        if mode == "training":
            out.sum().backward()
            assert torch.equal(x.grad, torch.full((3,), scale))
            assert torch.equal(y.grad, torch.full((3,), max(scale, 0.0)))
