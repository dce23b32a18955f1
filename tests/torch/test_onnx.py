"""Modules that call operators are exported to ONNX, and run by ONNX Runtime."""

import onnxruntime
import pytest
import torch

import opforge
from opforge import ops


class Block(torch.nn.Module):
    def __init__(self, probe):
        super().__init__()
        self.probe = probe
        self.scale = torch.nn.Parameter(torch.randn(8))
        self.weight = torch.nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, x):
        normed, summed = ops.add_rms_norm(x, x.sin(), self.scale)
        hidden = ops.swiglu(ops.generic_gemm(normed, self.weight), ops.rms_norm(summed, self.scale))
        q, k = ops.rope(hidden[:, None], summed[:, None], x.cos(), x.sin())
        out = self.probe.softmax(ops.attention(q, k, k, causal=True))
        self.probe.step(out, torch.ones_like(out), 2)
        return out


def assert_runs(path, model, x):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (got,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), model(x))


@pytest.fixture
def model(probe):
    torch.manual_seed(0)
    return Block(probe).requires_grad_(False).eval()


def test_a_module_is_exported_with_a_dynamic_length(model, tmp_path):
    path, shapes = tmp_path / "model.onnx", [{1: torch.export.Dim.DYNAMIC}]
    torch.onnx.export(model, (torch.randn(2, 5, 8),), path, dynamo=True, dynamic_shapes=shapes)

    assert_runs(path, model, torch.randn(2, 9, 8))


def test_an_exported_program_keeps_its_operators_until_it_is_converted(model, tmp_path):
    program = torch.export.export(model, (torch.randn(2, 5, 8),))
    assert "opforge.rms_norm" in str(program.run_decompositions().graph)

    torch.onnx.export(program, f=tmp_path / "model.onnx", dynamo=True)

    assert_runs(tmp_path / "model.onnx", model, torch.randn(2, 5, 8))


@pytest.mark.filterwarnings("ignore")  # It is deprecated, and warns of every size that is read.
def test_the_torchscript_exporter_works_too(tmp_path):
    class Gate(torch.nn.Module):
        def forward(self, x):
            return ops.swiglu(x, ops.rms_norm(x, x[0]))

    torch.onnx.export(Gate(), (torch.randn(3, 8),), tmp_path / "model.onnx", dynamo=False)

    assert_runs(tmp_path / "model.onnx", Gate(), torch.randn(3, 8))


def test_an_operator_without_a_reference_says_so(probe):
    class Root(torch.nn.Module):
        def forward(self, x):
            return probe.checked_sqrt(x)

    with pytest.raises(Exception) as raised:
        torch.onnx.export(Root().eval(), (torch.ones(3),), dynamo=True)
    assert isinstance(raised.value.__cause__, opforge.Error)
    assert "checked_sqrt has no ONNX form" in str(raised.value.__cause__)
