"""What verify cannot show of the quantising operators: that the references mean the right thing."""

import pytest
import torch
from torch.nn.functional import linear, silu
from torch.testing import assert_close

import opforge
from opforge import ops
from support.docs import blocks

E4M3, E5M2, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
LARGEST = {E4M3: 448, E5M2: 57344, INT8: 127}
every_dtype = pytest.mark.parametrize("dtype", LARGEST, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(got, exact):
    return ((got.double() - exact.double()).norm() / exact.double().norm()).item()


def assert_rounded(codes, scale, x):
    """Each is within half a step. A float's step is relative, down to its subnormals."""
    if codes.dtype is INT8:
        half_step = scale / 2
    else:
        info = torch.finfo(codes.dtype)
        half_step = x.abs().maximum(scale * info.tiny) * info.eps / 2
    assert ((codes.float() * scale - x).abs() <= 1.001 * half_step).all()


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (INT8, [254, -127, 3, 5, 0.9], [127, -64, 2, 2, 0]),
        (E4M3, [-896, 34, 38, 2**-8, 2**-10], [-448, 16, 20, 2**-9, 0]),
        (E5M2, [114688, 18, -22, 2**-15], [57344, 8, -12, 2**-16]),
    ],
    ids=str,
)
def test_the_largest_value_gets_the_largest_code_and_ties_go_to_even(
    dtype, values, expected, device
):
    codes, scale = ops.quantize(torch.tensor(values, device=device), dtype)

    assert (codes.float().tolist(), scale.item()) == (expected, 2)


@every_dtype
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_an_outlier_is_kept_and_spoils_no_other_row(dtype, size, device):
    x = torch.randn(9, 77, device=device) * size
    x[4, 5] *= 1e7

    assert_rounded(*ops.quantize(x, dtype), x)
    codes, scale = ops.quantize(x, dtype, per_row=True)
    assert_rounded(codes, scale, x)
    assert (codes.float().abs().amax(1) == LARGEST[dtype]).all()


@every_dtype
@pytest.mark.parametrize("value", [0.0, 1e-44, torch.finfo().max * 0.9999])
def test_the_ends_of_the_range_stay_finite(dtype, value, device):
    x = torch.full((4, 16), value, device=device)
    codes, _, scale = ops.quantize_transpose(x, dtype=dtype, headroom=8.0)

    for each, by in ((codes, scale), ops.quantize(x, dtype), ops.quantize(x, dtype, True)):
        assert (by > 0).all()
        assert_close(each.float() * by, x, rtol=1e-3, atol=1e-43)


@every_dtype
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("row", [0, 7], ids=["sampled", "not sampled"])
def test_an_overflow_reaches_the_product(dtype, bad, row, device):
    x = torch.randn(16, 32, device=device)
    weight, weight_scale = ops.quantize(x, INT8 if dtype is INT8 else E4M3)
    x[row, 3] = bad

    def nans(codes, scale):
        return ops.scaled_matmul(codes, weight, scale, weight_scale).isnan()

    assert nans(*ops.quantize(x, dtype)).all()
    assert nans(*ops.quantize_transpose(x, dtype=dtype, headroom=8.0)[::2]).all()
    assert nans(*ops.quantize_swiglu(x, x, dtype=dtype, headroom=8.0)[::2]).all()
    assert nans(*ops.quantize(x, dtype, True)).sum(1).tolist() == [
        16 * (i == row) for i in range(16)
    ]


@pytest.mark.parametrize("width", [136, 133])
@pytest.mark.parametrize(("outlier", "top"), [(30, 32), (1000, 1000)])
def test_headroom_guesses_from_every_32nd_row_and_never_clips(outlier, top, width, device):
    x = torch.rand(301, width, device=device)
    x[288, 7], x[299, 130] = -4, outlier

    codes, transposed, scale = ops.quantize_transpose(x, headroom=8.0)

    assert scale.item() == pytest.approx(top / 448)
    assert_rounded(codes, scale, x)
    assert transposed.shape == (width, 304)
    assert torch.equal(transposed[:, :301].float(), codes.float().T)
    assert not transposed[:, 301:].float().any()


def test_the_gate_and_its_gradients_are_autograds(device):
    both = torch.randn(37, 48, device=device, requires_grad=True)
    dy = torch.randn(37, 24, device=device)
    gate, up = both.chunk(2, 1)
    (out := silu(gate) * up).backward(dy)

    with torch.no_grad():
        assert_rounded(*ops.quantize_swiglu(gate, up)[::2], out)
        assert_rounded(*ops.quantize_swiglu(gate, up, dy, E5M2)[::2], both.grad)


@pytest.mark.parametrize("dtype", [E4M3, INT8], ids=str)
def test_a_product_of_whole_numbers_is_exact(dtype, device):
    a, b = torch.randint(-3, 4, (2, 5, 37)), torch.randint(-3, 4, (11, 37))
    a_scale, b_scale = 2.0 ** torch.randint(-3, 3, (2, 5, 1)), torch.tensor(0.5)
    bias = torch.arange(11.0)

    given = (a.float().to(dtype), b.float().to(dtype), a_scale, b_scale, bias)
    out = ops.scaled_matmul(*(each.to(device) for each in given), torch.float32)

    assert torch.equal(out.cpu(), linear(a * a_scale, b * b_scale, bias))


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "forward", "backward"),
    [(E4M3, None, 0.037, 0.037), (E4M3, E5M2, 0.037, 0.058), (INT8, None, 0.01, 0.01)],
    ids=str,
)
def test_a_linear_layer_is_off_by_its_formats_rounding(
    dtype, grad_dtype, forward, backward, per_row, device
):
    given = [
        torch.randn(shape, device=device, requires_grad=True)
        for shape in ((3, 23, 45), (51, 45), 51)
    ]
    grad = torch.randn(3, 23, 51, device=device) * 1e-12

    outs = ops.quantized_linear(*given, dtype, per_row, grad_dtype), linear(*given)
    got, exact = ((out, *torch.autograd.grad(out, given, grad)) for out in outs)

    errors = list(map(error, got, exact))
    assert errors == pytest.approx([forward, backward, backward, 0], rel=0.3, abs=1e-6)


def test_a_gradient_through_quantize_is_refused():
    codes, scale = ops.quantize(torch.randn(4, 16, requires_grad=True))

    with pytest.raises(opforge.Error, match="train with quantized_linear"):
        (codes.float() * scale).sum().backward()


def test_mistakes_are_named():
    x = torch.randn(4, 16)
    (floats, scale), (whole, scales) = ops.quantize(x), ops.quantize(x, INT8, True)

    with pytest.raises(opforge.Error, match="dtype must be float8_e4m3fn, float8_e5m2 or int8"):
        ops.quantize(x, torch.uint8)
    with pytest.raises(opforge.Error, match="both FP8 or both int8"):
        ops.scaled_matmul(floats, whole, scale, scales)
    with pytest.raises(opforge.Error, match="b_scale must be"):
        ops.scaled_matmul(whole, whole, scales, scales.T)
    with pytest.raises(opforge.Error, match="may differ only along axis"):
        ops.quantize_transpose(x, x.T)


def test_the_manuals_examples():
    names = {}
    for block in blocks("docs/operators/quant.md", "python"):
        exec(block, names)

    assert error(names["y"], linear(names["x"], names["weight"])) < 0.02
