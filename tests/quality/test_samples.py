"""Variants of the samples, related inputs, and devices that have no float64."""

from typing import Annotated

import pytest
import torch
from torch.overrides import TorchFunctionMode

from opforge import Tensor, bfloat16, float16, float32, normal, operator
from opforge.quality import cases, compare, verify
from support.verifying import add_operator, failures, results, unary

SOFTMAX = "def f(x): return x.softmax(-1)"
NAIVE_SOFTMAX = "def f(x): return x.exp() / x.exp().sum(-1, keepdim=True)"
ONLINE_SOFTMAX = """
    def f(x):
        largest, total = torch.full_like(x[:, :1], -math.inf), 0
        for tile in x.split(16, -1):
            raised = largest.maximum(tile.amax(-1, keepdim=True))
            total = total * (largest - raised).exp() + (tile - raised).exp().sum(-1, keepdim=True)
            largest = raised
        return (x - largest).exp() / total
"""
NORM = "def f(x): return x * (x.square().mean(-1, keepdim=True) + {}).rsqrt()"
FROM_ZERO = "def f(x): y = (x - x.amax(-1, True).relu()).exp(); return y / y.sum(-1, True)"
LESS_MAXIMUM = "def f(x): return x - x.amax(-1, keepdim=True)"


@pytest.mark.parametrize(
    ("variant", "reference", "wrong"),
    [
        ("negative", LESS_MAXIMUM, LESS_MAXIMUM + ".relu()"),
        ("tiny", NORM.format("1e-6"), NORM.format("0")),
        ("large", SOFTMAX, NAIVE_SOFTMAX),
        ("large", SOFTMAX, FROM_ZERO),
        ("masked", SOFTMAX, ONLINE_SOFTMAX),
    ],
    ids=["maximum from zero", "no eps", "no maximum", "softmax from zero", "masked first tile"],
)
def test_a_variant_finds_what_the_sample_misses(tmp_path, device, variant, reference, wrong):
    def project(name, more):
        contract = unary("normal(6, 64)", "[float32]", more=more)
        return add_operator(tmp_path / name, "f", contract, reference, wrong=wrong)

    others = {"negative", "tiny", "large", "masked"} - {variant}
    if variant == "negative":
        others.remove("large")  # Some of its rows are negative too.

    found = failures(project("all", ""), device)

    assert f"float32[6, 64] with x {variant}, contiguous" in found["portable.wrong"]
    assert failures(project("others", f"f.variants(*{sorted(others)})"), device) == {}


@pytest.mark.parametrize(
    ("sample", "reference", "promise", "variants"),
    [
        ("uniform(40, low=0.5, high=2)", "x.log()", "x >= 0.5", 0),
        ("uniform(40)", "x.sqrt()", "(x >= 0) & (x <= 1)", 1),
        ("uniform(40, low=-1, high=3)", "x.sin()", "(x >= -1) & (x <= 3)", 2),
        ("normal(40, mean=5, std=0.1)", "x.log()", "x > 4", 0),
        ("normal(40)", "x.exp()", "x.abs() < 9", 2),
        ("normal(40)", "x.relu()", "x.isfinite()", 3),
        ("normal(40)", "x.log_softmax(-1)", "x < math.inf", 4),
    ],
    ids=["range", "from zero", "across zero", "mean", "overflow", "no mask", "mask shows"],
)
def test_variants_stay_within_what_the_sample_and_reference_allow(
    tmp_path, sample, reference, promise, variants
):
    kernel = f"def f(x): assert ({promise}).all(); return {reference}"
    contract = unary(sample, "[float32]")
    add_operator(tmp_path, "f", contract, f"def f(x): return {reference}", strict=kernel)

    result = results(tmp_path)["portable.strict"]

    assert (result.detail, result.variants) == ("", variants)


def test_a_later_argument_is_masked_too(tmp_path):
    contract = """
        @operator(dtypes=[float32])
        def f(x: Tensor, bias: Tensor) -> Tensor:
            return x.like()

        @f.samples
        def samples():
            yield {"x": normal(6, 64), "bias": normal(64)}
    """
    wrong = "def f(x, bias): return (x + bias + 0 * bias).softmax(-1)"
    reference = "def f(x, bias): return (x + bias).softmax(-1)"
    add_operator(tmp_path, "f", contract, reference, wrong=wrong)

    assert "with bias masked" in failures(tmp_path)["portable.wrong"]


DEQUANTISE = """
    @operator(dtypes=[float32, bfloat16])
    def f(codes: Annotated[Tensor, float8_e4m3fn], scale: Tensor) -> Tensor:
        return scale.like(codes.shape)

    @f.samples
    def samples():
        real = normal(8, 64)
        scale = derived(lambda real: real.abs().amax(1, keepdim=True) / 448, real)
        yield {"codes": derived(lambda real, scale: (real / scale).clamp(-448, 448), real, scale),
               "scale": scale}
"""


def test_values_agree_with_their_scales_in_every_layout_and_variant(tmp_path, device):
    kernel = """
        def f(codes, scale):
            assert (codes.float().abs().amax(1) == 448).all()
            return (codes.float() * scale).to(scale.dtype)
    """
    clamped = "def f(codes, scale): return codes.to(scale.dtype) * scale.clamp(min=1e-4)"
    reference = "def f(codes, scale): return codes.to(scale.dtype) * scale"
    add_operator(tmp_path, "f", DEQUANTISE, reference, honest=kernel, clamped=clamped)

    found = results(tmp_path, device)

    assert (found["portable.honest"].detail, found["portable.honest"].variants) == ("", 6)
    assert "with the source of codes tiny" in found["portable.clamped"].detail


def test_an_input_can_derive_from_an_argument(tmp_path):
    contract = """
        @operator(dtypes=FLOATS)
        def f(largest: Tensor, x: Tensor) -> Tensor:
            return x.like()

        @f.samples
        def samples():
            x = normal(5, 9)
            yield {"largest": derived(lambda x: x.amax(1, True), x), "x": x, "_gradients": []}
    """
    recomputes = "def f(largest, x): return x - x.amax(1, True)"
    add_operator(tmp_path, "f", contract, "def f(largest, x): return x - largest", own=recomputes)

    assert failures(tmp_path) == {}


@pytest.mark.parametrize(
    ("function", "message"), [("lambda x: 1 / 0", "ZeroDivision"), ("lambda x: 1", "a tensor")]
)
def test_a_faulty_derivation_is_named(tmp_path, function, message):
    add_operator(tmp_path, "f", unary(f"derived({function}, normal(3))"), "def f(x): return -x")

    detail = failures(tmp_path)["contract"]

    assert "cannot derive x" in detail and message in detail


class Demoting(TorchFunctionMode):
    """As torch_npu does, turns a cast to float64 into one to float32."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        args = [torch.float32 if arg is torch.float64 else arg for arg in args]
        return func(*args, **(kwargs or {}))


def test_a_device_that_takes_float32_for_float64_is_found_out():
    uncached = cases.has_float64.__wrapped__

    assert uncached(cases.CPU)
    with Demoting():
        assert not uncached(cases.CPU)


def test_without_float64_the_exact_answer_comes_from_the_cpu(tmp_path, device, monkeypatch):
    for module in (compare, verify):
        monkeypatch.setattr(module, "has_float64", lambda device: False)
    reference = """
        def f(x):
            assert x.is_cpu or x.dtype != torch.float64
            return x.softmax(-1)
    """
    honest = """
        def f(x):
            assert x.dtype != torch.float64
            return x.float().log_softmax(-1).exp().to(x.dtype)
    """
    wrong = "def f(x): y = x.softmax(-1); return y * (y > 1e-4)"
    contract = unary("normal(6, 64, std=3)")
    add_operator(tmp_path, "f", contract, reference, honest=honest, wrong=wrong)

    found = results(tmp_path, device)

    assert (found["portable.honest"].detail, found["portable.honest"].calls) == ("", 3 * 7)
    assert "out is wrong" in found["portable.wrong"].detail


def test_a_near_tie_that_a_variant_makes_may_go_either_way(tmp_path, device):
    """The sigmoids of unequal tiny logits may round to the same float32."""
    contract = """
        @operator(dtypes=[float32, float16], outputs=("scores", "ids"))
        def f(x: Tensor) -> tuple[Tensor, Tensor]:
            return x.like((x.shape[0], 1)), x.like((x.shape[0], 1), int64)

        @f.backward("x")
        def gradient(grad_scores, x, ids):
            chosen = (x.gather(1, ids).double() / 16).sigmoid()
            slope = grad_scores * chosen * (1 - chosen) / 16
            return torch.zeros_like(x).scatter(1, ids, slope.to(x))

        @f.samples
        def samples():
            yield {"x": normal(300, 60)}
    """
    choose = """
        def f(x):
            scores = (x.to(torch.promote_types(x.dtype, torch.float32)) / 16).sigmoid()
            ids = {}.argmax(1, keepdim=True)
            return scores.gather(1, ids).to(x.dtype), ids
    """
    add_operator(
        tmp_path, "f", contract, choose.format("scores"), coarser=choose.format("(scores + 4)")
    )

    assert failures(tmp_path, device) == {}


def test_a_tensor_follows_the_dtype_under_test_if_it_can_follow_them_all():
    @operator(dtypes=[float32, bfloat16])
    def f(
        x: Tensor,
        wider: Annotated[Tensor, float16, bfloat16, float32],
        narrower: Annotated[Tensor, float16, bfloat16],
    ) -> Tensor:
        return x.like()

    sample = {"x": normal(2), "wider": normal(2), "narrower": normal(2)}

    for ours, theirs in (float32, torch.float32), (bfloat16, torch.bfloat16):
        (case,) = cases.make_cases(f, [sample], ours, cases.CPU)
        assert [each.dtype for each in case.args] == [theirs, theirs, torch.float16]
