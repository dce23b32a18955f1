"""A contract that makes no sense is refused where it is written."""

import sys

import pytest

import opforge
from opforge import FLOATS, LaunchOnly, Overwritten, Seed, Tensor, float32, operator
from opforge.project.model import open_project
from support.verifying import add_operator


def untyped(x) -> Tensor: ...
def no_result(x: Tensor): ...
def no_tensor(n: int) -> Tensor: ...
def no_effect(x: Tensor) -> None: ...
def clash(out: Tensor) -> Tensor: ...
def variadic(*x: Tensor) -> Tensor: ...
def bad_default(x: Tensor, n: int = 0.5) -> Tensor: ...
def hidden_tensor(x: LaunchOnly[Tensor]) -> Tensor: ...
def written_number(x: Tensor, n: Overwritten[int]) -> Tensor: ...
def scalar(x: Tensor) -> int: ...
def only_seed(seed: Seed = None) -> Tensor: ...
def written_seed(x: Tensor, seed: Overwritten[Seed]) -> Tensor: ...
def hidden_list(xs: LaunchOnly[list[Tensor]]) -> Tensor: ...
def maybe(x: Tensor) -> tuple[Tensor, Tensor | None]: ...
def pair(x: Tensor) -> tuple[Tensor, Tensor]: ...


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (untyped, {}, "'x' has no type that a kernel can take"),
        (variadic, {}, "'x' has no type that a kernel can take"),
        (no_result, {}, "does not say what it returns"),
        (scalar, {}, "returns what no kernel can give"),
        (only_seed, {}, "needs a tensor argument"),
        (written_seed, {}, "is a Seed, so it cannot be Overwritten"),
        (hidden_list, {}, "cannot be LaunchOnly"),
        (maybe, {"bounded": ["out1"]}, "can be neither None nor permuted"),
        (pair, {"permuted": ["out2"]}, "'out2', which is not an output"),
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


@pytest.mark.parametrize("future", ["", "from __future__ import annotations\n"])
def test_an_optional_tensor_with_a_list_of_dtypes_works_or_says_how_to_write_it(tmp_path, future):
    declared = "def f(x: Tensor, w: Annotated[Tensor, [float32, int8]] | None) -> Tensor: ..."
    add_operator(tmp_path, "f", f"@operator(dtypes=FLOATS)\n{declared}", "")
    path = tmp_path / "src/small/f/op.py"
    path.write_text(future + path.read_text())
    folder = open_project(tmp_path).operator("f")

    if sys.version_info >= (3, 12, 3) or (3, 11, 9) <= sys.version_info < (3, 12):
        assert folder.contract.parameters[1].dtypes == (float32, opforge.int8)
    else:
        with pytest.raises(opforge.Error, match=r"write Annotated\[Tensor \| None, \[a, b\]\]"):
            _ = folder.contract


def test_the_signature_shows_all_that_an_older_host_or_kernel_could_not_handle():
    @operator(dtypes=FLOATS, permuted="out0")
    def f(
        xs: Overwritten[list[Tensor]], scales: list[float], seed: Seed = None
    ) -> tuple[Tensor, Tensor | None]: ...

    assert f.signature == (
        "f(xs: overwritten list[Tensor], scales: list[float], seed: Seed)"
        " -> (permuted out0, out1 | None)"
    )


@pytest.mark.parametrize(
    ("shape", "strides", "order"),
    [
        ((2, 3, 4, 5), (60, 1, 15, 3), (0, 2, 3, 1)),
        ((2, 3, 4), (100, 2, 10), (0, 2, 1)),
        ((1, 3, 4), (1, 1, 3), (0, 2, 1)),
        ((2, 1, 4), (4, 1, 1), (0, 1, 2)),
        ((2, 3, 4), (0, 4, 1), (0, 1, 2)),
        ((2, 3), None, (0, 1)),
    ],
)
def test_dim_order_follows_the_strides_that_matter(shape, strides, order):
    x = Tensor(shape, float32, strides=strides)

    assert x.dim_order == x.like(dim_order=x.dim_order).dim_order == order


def test_an_output_is_contiguous_unless_it_is_declared_permuted():
    def same(x: Tensor) -> Tensor:
        return x

    def turned(x: Tensor) -> Tensor:
        return x.like(dim_order=(1, 0))

    x = Tensor((2, 3), float32, strides=(1, 2))

    assert operator(dtypes=FLOATS)(same).infer([x])[0].strides is None
    assert operator(dtypes=FLOATS, permuted="out")(turned).infer([x])[0].strides == (1, 2)
    with pytest.raises(opforge.Error, match='permuted="out"'):
        operator(dtypes=FLOATS)(turned).infer([x])
    with pytest.raises(opforge.Error, match="is no order of an output's 1 axes"):
        operator(dtypes=FLOATS, permuted="out")(turned).infer([Tensor((2,), float32)])


def test_a_backward_rule_may_ask_only_for_what_exists():
    contract = operator(dtypes=FLOATS)(pair)

    with pytest.raises(opforge.Error, match="did you mean 'grad_out0'"):
        contract.backward("x")(lambda grad_ot0: None)
    with pytest.raises(opforge.Error, match="'y' is not a tensor argument"):
        contract.backward("y")(lambda x: None)
    with pytest.raises(opforge.Error, match=r'@pair\.backward\("x"\)'):
        contract.backward(lambda x: None)
