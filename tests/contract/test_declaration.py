"""A contract that makes no sense is refused where it is written."""

import pytest

import opforge
from opforge import FLOATS, LaunchOnly, Overwritten, Tensor, operator


def untyped(x) -> Tensor: ...
def no_result(x: Tensor): ...
def no_tensor(n: int) -> Tensor: ...
def no_effect(x: Tensor) -> None: ...
def clash(out: Tensor) -> Tensor: ...
def variadic(*x: Tensor) -> Tensor: ...
def bad_default(x: Tensor, n: int = 0.5) -> Tensor: ...
def hidden_tensor(x: LaunchOnly[Tensor]) -> Tensor: ...
def written_number(x: Tensor, n: Overwritten[int]) -> Tensor: ...
def pair(x: Tensor) -> tuple[Tensor, Tensor]: ...


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (untyped, {}, "'x' has no type that a kernel can take"),
        (variadic, {}, "'x' has no type that a kernel can take"),
        (no_result, {}, "does not say what it returns"),
        (no_tensor, {}, "needs a tensor argument"),
        (no_effect, {}, "has no output and overwrites nothing"),
        (clash, {}, "uses the name 'out' twice"),
        (bad_default, {}, "declared as int but defaults to 0.5"),
        (hidden_tensor, {}, "cannot be LaunchOnly"),
        (written_number, {}, "is not a tensor"),
        (pair, {"outputs": ["a"]}, "returns 2 outputs but names 1"),
        (pair, {"outputs": ["a", 'b"; //']}, "not an ASCII identifier"),
        (pair, {"bounded": ["out2"]}, "'out2', which is not an output"),
        (pair, {"saved": ["out0"]}, "saved outputs last"),
        (pair, {"autocast": "lowr"}, "did you mean 'lower'"),
        (pair, {"dtypes": ["float32"]}, "opforge's own dtypes"),
    ],
)
def test_a_bad_contract_says_what_is_wrong(function, options, message):
    with pytest.raises(opforge.Error, match=message):
        operator(**{"dtypes": FLOATS, **options})(function)


@pytest.mark.parametrize("spelling", [list, tuple])
def test_a_list_of_ints_compares_with_a_shape_however_it_is_spelt(spelling):
    @operator(dtypes=FLOATS)
    def expect(x: Tensor, shape: list[int]) -> Tensor:
        opforge.require(x.shape == shape, "x must have that shape")
        return x.like()

    assert expect.infer([Tensor((4, 8), opforge.float32), spelling((4, 8))])[0].shape == (4, 8)


def test_a_backward_rule_may_ask_only_for_what_exists():
    contract = operator(dtypes=FLOATS)(pair)

    with pytest.raises(opforge.Error, match="did you mean 'grad_out0'"):
        contract.backward("x")(lambda grad_ot0: None)
    with pytest.raises(opforge.Error, match="'y' is not a tensor argument"):
        contract.backward("y")(lambda x: None)
    with pytest.raises(opforge.Error, match=r'@pair\.backward\("x"\)'):
        contract.backward(lambda x: None)
