"""An author can say how near is near enough, for each result."""

import pytest

import opforge
from opforge import Tensor
from support import write
from support.docs import fences
from support.verifying import add_operator, failures, results, unary

GELU = "def f(x): return torch.nn.functional.gelu(x)"
TANH_GELU = "def f(x): return torch.nn.functional.gelu(x, approximate='tanh')"
ARGMAX = unary("integers(9, 40, high=4)", "[float32]", "x.like(x.shape[:1], int64)")
FIRST, LAST = "def f(x): return x.argmax(-1)", "def f(x): return 39 - x.flip(-1).argmax(-1)"
IS_LARGEST = """
@f.check("out")
def is_largest(got, expected, x):
    return x.gather(1, got[:, None])[:, 0] == x.amax(1)
"""


@pytest.mark.parametrize(
    ("stated", "passes"), [("atol=0", False), ("atol=1e-4", False), ("atol=5e-4", True)]
)
def test_an_approximation_passes_within_its_tolerance(tmp_path, stated, passes):
    contract = unary("normal(4, 999, std=3)", more=f"f.tolerance('out', {stated})")
    add_operator(tmp_path, "f", contract, GELU, tanh=TANH_GELU)

    assert list(failures(tmp_path)) == ([] if passes else ["portable.tanh"])


def test_a_relative_tolerance_excuses_no_absolute_error(tmp_path):
    contract = unary("normal(4, 999)", more="f.tolerance('out', rtol=0.02)")
    kernels = {"scaled": "def f(x): return x * 1.01", "moved": "def f(x): return x + 0.001"}
    add_operator(tmp_path, "f", contract, "def f(x): return x * 1", **kernels)

    assert list(failures(tmp_path)) == ["portable.moved"]


@pytest.mark.parametrize(("named", "passes"), [("out", False), ("grad_x", True)])
def test_a_gradient_has_a_tolerance_of_its_own(tmp_path, named, passes):
    more = f"""
        f.tolerance({named!r}, atol=1e-2)

        @f.backward("x")
        def gradient(grad, x):
            return torch.ops.aten.gelu_backward(grad, x, approximate="tanh")
    """
    add_operator(tmp_path, "f", unary("normal(4, 99)", "[float32]", more=more), GELU)

    assert (failures(tmp_path) == {}) == passes


@pytest.mark.parametrize(
    ("stated", "failing"), [("", {"up", "far"}), ("f.tolerance('out', atol=1)", {"far"})]
)
def test_a_quantiser_may_round_a_tie_the_other_way_if_it_says_so(tmp_path, stated, failing):
    add_operator(
        tmp_path,
        "f",
        unary("normal(4, 99)", "[bfloat16]", "x.like(x.shape, int16)", stated),
        "def f(x): return (x.double() * 16).round().short()",
        up="def f(x): return (x.double() * 16 + 0.5).floor().short()",
        far="def f(x): return (x.double() * 16).round().short() + 2",
    )

    assert set(failures(tmp_path)) == {f"portable.{name}" for name in failing}


def test_integers_that_float64_cannot_tell_apart_differ(tmp_path):
    contract = unary("integers(9, low=2**60, high=2**61)", "[int64]")
    add_operator(tmp_path, "f", contract, "def f(x): return x + 0", off="def f(x): return x ^ 1")

    assert "wrong in 9 of 9" in failures(tmp_path)["portable.off"]


def test_a_check_lets_an_argmax_break_ties_its_own_way(tmp_path):
    kernels = {"last": LAST, "least": "def f(x): return x.argmin(-1)"}
    strict = add_operator(tmp_path / "strict", "f", ARGMAX, FIRST, **kernels)
    checked = add_operator(tmp_path / "checked", "f", ARGMAX + IS_LARGEST, FIRST, **kernels)

    assert set(failures(strict)) == {"portable.last", "portable.least"}
    assert failures(checked) == {
        "portable.least": "float32[9, 40], contiguous: "
        "out fails the check is_largest in 9 of 9 places, first at [0]"
    }


def test_a_check_needs_no_reference(tmp_path):
    least = "def f(x): return x.argmin(-1)"
    add_operator(tmp_path, "f", ARGMAX + IS_LARGEST, None, last=LAST, least=least)

    found = results(tmp_path)

    assert found["portable.last"].ok and not found["portable.least"].ok


def test_a_check_that_returns_nothing_does_not_pass(tmp_path):
    add_operator(tmp_path, "f", ARGMAX + IS_LARGEST.replace("return", ""), FIRST)

    assert "must return a bool" in failures(tmp_path)["reference.torch"]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda f: f.tolerance("uot", atol=1), "did you mean 'out'"),
        (lambda f: f.tolerance(atol=1), "must name the results"),
        (lambda f: f.tolerance("out", atol=-1), "atol must be a finite number"),
        (lambda f: f.tolerance("out", rtol=float("nan")), "rtol must be a finite number"),
        (lambda f: f.tolerance("out", "out"), "has a tolerance or a check already"),
        (lambda f: f.check(lambda got, expected: True), "must name the results"),
        (lambda f: f.check("out")(lambda got: True), "too few parameters"),
        (lambda f: f.check("out")(lambda got, expected, xx: True), "did you mean 'x'"),
        (lambda f: f.variants("masks"), "did you mean 'masked'"),
        (lambda f: opforge.derived(opforge.normal(3), abs), "takes a function, then"),
    ],
)
def test_a_faulty_statement_is_refused(state, message):
    @opforge.operator(dtypes=opforge.FLOATS)
    def f(x: Tensor) -> Tensor:
        return x.like()

    with pytest.raises(opforge.Error, match=message):
        state(f)


def test_the_manuals_examples_pass(tmp_path):
    files = {info[1]: text for info, text in fences("docs/quality.md") if info[1:]}
    names = {name.split("/")[0] for name in files}
    assert len(names) == 3

    for name in names:
        project = add_operator(tmp_path / name, name, "", None)
        write(project / "src/small", {k: v for k, v in files.items() if k.startswith(f"{name}/")})
        assert failures(project) == {}
