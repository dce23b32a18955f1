"""Element types in C++, and a dtype as an argument."""

import math
import shutil
from typing import Annotated

import pytest
import torch

import opforge
from opforge import DType, LaunchOnly, Tensor, bfloat16, float32, operator
from support import REPOSITORY, cli, ran
from support.docs import blocks

TYPED = REPOSITORY / "tests/projects/typed"
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
NARROW = [torch.float16, torch.bfloat16, *FP8]
X = torch.tensor([0.3, -1.7, 100.0])


@pytest.fixture(scope="module")
def typed():
    return opforge.load(TYPED)


@pytest.fixture
def native():
    with opforge.policy(prefer="vendor", strict=True):
        yield


def assert_same(got, expected):
    """Bit for bit, but for which NaN it is."""
    assert got.dtype == expected.dtype
    got, expected = got.float(), expected.float()
    same = (got.view(torch.int32) == expected.view(torch.int32)) | (got.isnan() & expected.isnan())
    assert same.all(), f"{got[~same][:4]} should be {expected[~same][:4]}"


def rounded(x, dtype):
    """Some releases of PyTorch overflow float8_e4m3fn to NaN, and the later ones saturate."""
    return (x.clamp(-448, 448) if dtype == torch.float8_e4m3fn else x).to(dtype)


@pytest.mark.parametrize("dtype", NARROW)
def test_floats_round_as_in_pytorch(typed, native, device, dtype):
    # Of the lower 16 bits, FP8 depends only on whether any is set. The rest are half's ties.
    lower = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bits = torch.arange(-(2**15), 2**15)[:, None] << 16 | lower
    x = bits.int().view(torch.float32).to(device)

    assert_same(typed.cast(x, dtype), rounded(x, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FP8)
def test_every_float_rounds_as_in_pytorch_on_a_gpu(typed, native, dtype):
    for start in range(-(2**31), 2**31, 2**26):
        x = torch.arange(start, start + 2**26, device="cuda").int().view(torch.float32)
        assert_same(typed.cast(x, dtype), rounded(x, dtype))


@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_value_widens_exactly(typed, native, device, dtype):
    x = torch.arange(256, device=device).byte().view(dtype)

    assert_same(typed.cast(x, torch.float32), x.float())


def test_e4m3_saturates_and_e5m2_overflows_to_infinity(typed, native, device):
    x = torch.tensor([465, 61439, 61440, -math.inf], device=device)

    assert typed.cast(x, FP8[0]).tolist() == [448, 448, 448, -448]
    assert typed.cast(x, FP8[1]).tolist() == [448, 57344, math.inf, -math.inf]


@pytest.mark.parametrize("dtype", NARROW)
def test_numeric_limits(typed, native, device, dtype):
    info, finite = torch.finfo(dtype), dtype == torch.float8_e4m3fn
    digits = 1 - math.log2(info.eps)
    expected = [
        *(info.min, info.max, info.tiny, info.eps, info.tiny * info.eps, 0.5),
        *(info.max if finite else math.inf, math.nan, math.nan),
        *(not finite, digits, math.frexp(info.tiny)[1], math.frexp(info.max)[1]),
        *(math.floor((digits - 1) * math.log10(2)), math.ceil(digits * math.log10(2) + 1)),
        *(math.ceil(math.log10(info.tiny)), math.floor(math.log10(info.max))),
    ]

    got = typed.limits(torch.empty(0, dtype=dtype, device=device))

    assert_same(got.cpu(), torch.tensor(expected))


def test_a_dtype_argument_is_pytorchs_or_ours_and_chooses_a_variant(typed):
    with opforge.trace() as calls:
        assert_same(typed.cast(X), X.half())
        assert_same(typed.cast(X, dtype=opforge.bfloat16), X.bfloat16())
        assert_same(typed.cast(X, torch.float64), X.double())
        assert_same(torch.ops.typed.cast(X), X.half())

    assert [call.impl for call in calls] == [*["vendor.cpu"] * 2, "reference.torch", "vendor.cpu"]
    assert (
        opforge.which(typed.cast, X, torch.float64).rejected["vendor.cpu"]
        == "has no float64 variant"
    )


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        (torch.int32, "must be a floating-point type"),
        (torch.uint16, "dtype must be DType, not torch.uint16"),
        ("float16", "dtype must be DType, not str"),
        ([], "dtype must be DType, not list"),
        (None, "dtype must be DType, not NoneType"),
    ],
)
def test_a_wrong_dtype_argument_is_refused(typed, dtype, message):
    with pytest.raises(opforge.Error, match=message):
        typed.cast(X, dtype)


def test_a_dtype_argument_is_compiled_exported_and_differentiated(typed, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return typed.cast(x), typed.cast(x, torch.bfloat16), typed.cast(x, opforge.float32)

    torch.export.save(torch.export.export(Model(), (X,)), tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()
    for model in exported, torch.compile(Model(), fullgraph=True, backend="aot_eager"):
        x = X.clone().requires_grad_()
        with opforge.trace() as calls:
            outputs = model(x)
            sum(output.sum() for output in outputs).backward()
        for got, expected in zip(outputs, (X.half(), X.bfloat16(), X), strict=True):
            assert_same(got, expected)
        assert x.grad.tolist() == [3, 3, 3] and set(ran(calls)) == {"cast vendor.cpu"}


def test_the_manuals_dispatch_runs(tmp_path):
    project = shutil.copytree(TYPED, tmp_path / "typed")
    kernel = next(text for text in blocks("docs/kernels.md", "cpp") if "dispatch" in text)
    source = f'#include "op.h"\n{kernel}\nOPFORGE_KERNEL(Cast, float)'
    (project / "src/typed/cast/cpu.cc").write_text(source)

    with opforge.policy(prefer="vendor", strict=True):
        assert_same(opforge.load(project).cast(X, FP8[0]), X.to(FP8[0]))


def test_verify_takes_a_dtype_argument():
    assert "vendor.cpu" in cli("verify", TYPED, "--op", "cast", "--device", "cpu").stdout


@pytest.mark.parametrize("group", [list, tuple, frozenset])
def test_a_tensors_own_dtypes_may_be_any_collection(group):
    @operator(dtypes=[float32])
    def scale(
        x: Tensor, weight: Annotated[Tensor | None, group([bfloat16, float32])]
    ) -> Tensor: ...

    assert scale.parameters[1].dtypes == (bfloat16, float32) and scale.parameters[1].optional


@pytest.mark.parametrize(
    ("hint", "message"),
    [
        (LaunchOnly[DType], "cannot be LaunchOnly"),
        (Annotated[Tensor, [torch.float32]], "opforge's own dtypes"),
    ],
)
def test_a_wrong_dtype_declaration_is_refused(hint, message):
    def function(x: Tensor, other: hint) -> Tensor: ...

    with pytest.raises(opforge.Error, match=message):
        operator(dtypes=[float32])(function)
