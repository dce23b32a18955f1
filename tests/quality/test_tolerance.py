"""The default comparison fails an error in the small outputs, and passes honest rounding."""

import re

import pytest

from support.verifying import add_operator, failures, results, unary

SOFTMAX = "def f(x): return x.softmax(-1)"
GELU = "def f(x): return torch.nn.functional.gelu(x)"
TO_FP8 = """
    def f(x):
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return (x / (x.abs().amax(-1, keepdim=True) / 448)).to(torch.float8_e4m3fn)
"""


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("reference", "wrong"),
    [
        (SOFTMAX, "y = x.softmax(-1); return y * (y > 4e-4)"),
        (SOFTMAX, "y = x.softmax(-1); return y.where(y > 1e-5, y * 2)"),
        (GELU, "return torch.nn.functional.gelu(x) * (x > -3)"),
        ("def f(x): return x.exp()", "return x.exp().clamp(min=1e-3)"),
        ("def f(x): return x * 3", "return x * 3 + 1e-3"),
    ],
    ids=["zeroed", "doubled", "tail", "floor", "offset"],
)
def test_an_error_in_the_small_outputs_fails(tmp_path, device, dtype, reference, wrong):
    contract = unary("normal(4, 2048, std=3)", f"[{dtype}]", more="f.variants()")
    add_operator(tmp_path, "f", contract, reference, wrong=f"def f(x): {wrong}")

    found = failures(tmp_path, device)

    assert list(found) == ["portable.wrong"] and "out is wrong" in found["portable.wrong"]


def test_large_outputs_in_16_bits_are_held_to_their_last_places(tmp_path, device):
    contract = unary("normal(4, 2048, std=3)", "[bfloat16]")
    add_operator(tmp_path, "f", contract, SOFTMAX, wrong="def f(x): return x.softmax(-1) * 1.03")

    assert list(failures(tmp_path, device)) == ["portable.wrong"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fp8_may_round_a_tie_either_way_but_not_drop_small_values(tmp_path, device, dtype):
    scaled = "def f(x): y = x.float() * (448 / x.float().abs().amax(-1, keepdim=True)); return "
    add_operator(
        tmp_path,
        "f",
        unary("normal(16, 4096)", f"[{dtype}]", "x.like(x.shape, float8_e4m3fn)"),
        TO_FP8,
        honest=scaled + "y.to(torch.float8_e4m3fn)",
        drops=scaled + "y.where(y.abs() > 0.5, 0).to(torch.float8_e4m3fn)",
        shrinks=scaled + "(y * 0.9).to(torch.float8_e4m3fn)",
    )

    assert set(failures(tmp_path, device)) == {"portable.drops", "portable.shrinks"}


def assert_passes(project, device):
    found = results(project, device)
    assert [each.detail for each in found.values() if not each.ok] == []
    assert found["portable.honest"].calls and found["portable.honest"].variants


@pytest.mark.parametrize(
    ("reference", "honest"),
    [
        ("x.tanh()", "2 * torch.sigmoid(2 * w) - 1"),
        ("x.sigmoid()", "0.5 + 0.5 * torch.tanh(w / 2)"),
        ("torch.nn.functional.gelu(x)", "w * (0.5 + 0.5 * torch.erf(w * 0.5**0.5))"),
        ("torch.nn.functional.elu(x)", "w.where(w > 0, w.exp() - 1)"),
        (
            "torch.nn.functional.softplus(x, threshold=50)",
            "w.relu() + (1 + (-w.abs()).exp()).log()",
        ),
        ("x.softmax(-1)", "((w - w.logsumexp(-1, keepdim=True)) / math.log(2)).exp2()"),
        ("x.log_softmax(-1)", "w - w.logsumexp(-1, keepdim=True)"),
        ("x - x.mean(-1, keepdim=True)", "w - w.flip(-1).sum(-1, keepdim=True) / 300"),
    ],
    ids=["tanh", "sigmoid", "gelu", "elu", "softplus", "softmax", "log_softmax", "centre"],
)
def test_the_usual_formulas_pass_though_they_cancel(tmp_path, device, reference, honest):
    kernel = f"def f(x): w = x.float(); return ({honest}).to(x.dtype)"
    contract = unary("normal(9, 300, std=3)", "[float32, float16, bfloat16]")
    add_operator(tmp_path, "f", contract, f"def f(x): return {reference}", honest=kernel)

    assert_passes(tmp_path, device)


@pytest.mark.parametrize("sizes", [(24, 4096, 24), (1, 4096, 1)], ids=["matrix", "dot"])
def test_a_product_that_is_added_up_term_by_term_passes(tmp_path, device, sizes):
    """No order of summation is less accurate, and a lone output has no others to set its scale."""
    contract = f"""
        @operator(dtypes=[float32, bfloat16])
        def f(a: Tensor, b: Tensor) -> Tensor:
            return a.like((a.shape[0], b.shape[1]))

        @f.samples
        def samples():
            rows, depth, columns = {sizes}
            for _ in range(1 if rows > 1 else 20):
                yield {{"a": normal(rows, depth), "b": normal(depth, columns), "_gradients": []}}
    """
    kernel = """
        def f(a, b):
            terms = (a.float().T[:, :, None] * b.float()[:, None]).cpu().numpy()
            return torch.from_numpy(terms.cumsum(0, out=terms)[-1]).to(a)
    """
    add_operator(tmp_path, "f", contract, "def f(a, b): return a @ b", honest=kernel)

    assert_passes(tmp_path, device)


def test_flash_attention_as_a_gpu_rounds_it_passes(tmp_path, device):
    """Matrix units take the probabilities and their gradient in 16 bits; the reference does not."""
    contract = """
        @operator(dtypes=[float32, float16, bfloat16], outputs=("out", "lse"), saved="lse")
        def f(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            return q.like(), q.like(q.shape[:-1], float32)

        @f.backward("q", "k", "v")
        def gradients(grad, q, k, v, out, lse):
            narrow = lambda tensor: tensor.to(out.dtype).float()
            grad, q, k, v = map(narrow, (grad, q, k, v))
            p = (q @ k.mT * (0.25 * math.log2(math.e)) - lse[..., None] * math.log2(math.e)).exp2()
            p = p.tril()
            ds = narrow(p * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)))
            wide = ds @ k * 0.25, ds.mT @ q * 0.25, narrow(p).mT @ grad
            return [each.to(out.dtype) for each in wide]

        @f.samples
        def samples():
            for shape in [(6, 70, 16), (40, 2, 16), (3, 1, 16)]:
                yield {"q": normal(*shape), "k": normal(*shape), "v": normal(*shape)}
    """
    scores = """
        def f(q, k, v):
            wide = torch.promote_types(q.dtype, torch.float32)
            scores = q.to(wide) @ k.to(wide).mT / 4
            scores = scores.where(torch.ones_like(scores).tril() > 0, -math.inf)
    """
    reference = """
            return (scores.softmax(-1) @ v.to(wide)).to(q.dtype), scores.logsumexp(-1)
    """
    kernel = """
            largest = scores.amax(-1, keepdim=True)
            p = ((scores - largest) * math.log2(math.e)).exp2()
            total = p.sum(-1, keepdim=True)
            out = p.to(q.dtype).float() @ v.float() / total
            return out.to(q.dtype), (largest + total.log())[..., 0]
    """
    add_operator(tmp_path, "f", contract, scores + reference, honest=scores + kernel)

    assert_passes(tmp_path, device)


def test_a_gradient_that_cancels_to_nothing_passes(tmp_path, device):
    """A row of one element normalises to its sign, so its gradient is rounding alone."""
    rule = """
        @f.backward("x")
        def gradient(grad, x):
            wide, scale = x.float(), (x.float().square() + 1e-12).rsqrt()
            return (grad * scale - wide * (grad * wide * scale**3)).to(x.dtype)
    """
    function = "def f(x): return x * (x.double().square() + 1e-12).rsqrt().to(x.dtype)"
    contract = unary("normal(500, 1)", "[float32, bfloat16]", more=rule)
    add_operator(tmp_path, "f", contract, function, honest=function)

    assert_passes(tmp_path, device)


@pytest.mark.parametrize(
    ("dtype", "value", "reference", "wrong", "told"),
    [
        ("int64", 2**60, "x + 1", "x + 0", f"it is {2**60} and should be {2**60 + 1}"),
        ("float64", 1.0, "x + 0", "x + 1e-11", "it is 1.00000000001 and should be 1.0 within"),
        ("float32", -1.0, "x.log()", "x.abs().log()", "it is 0 and should be nan$"),
    ],
)
def test_a_failure_shows_two_values_that_differ(tmp_path, dtype, value, reference, wrong, told):
    contract = unary(f"constant([{value}])", f"[{dtype}]")
    add_operator(
        tmp_path, "f", contract, f"f = lambda x: {reference}", bad=f"f = lambda x: {wrong}"
    )

    assert re.search(told, failures(tmp_path)["portable.bad"])
