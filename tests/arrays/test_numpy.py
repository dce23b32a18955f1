"""Operators on NumPy's arrays."""

import inspect

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal

import opforge
import opforge.numpy
from support import ran
from support.arrays import write_kinds

X = np.arange(-5, 7, dtype=np.float32).reshape(3, 4)


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    return opforge.numpy.load(write_kinds(tmp_path_factory.mktemp("kinds")))


def field_of_records(values):
    records = np.zeros(values.shape, [("tag", np.uint8), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


def misaligned(values):
    moved = np.ndarray(values.shape, values.dtype, np.empty(values.nbytes + 1, np.uint8), 1)
    moved[...] = values
    return moved


LAYOUTS = {
    "contiguous": np.array,
    "column-major": np.asfortranarray,
    "stepped": lambda values: np.repeat(values, 2, 1)[:, ::2],
    "reversed": lambda values: np.array(values[::-1])[::-1],
    "field": field_of_records,
    "misaligned": misaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_read_and_overwritten(ops, layout):
    weight = layout(X)

    assert_array_equal(ops.add_relu(weight, X), np.maximum(2 * X, 0))
    assert ops.step(weight, layout(X), count=np.int64(2)) is None
    assert_array_equal(weight, X / 2)


def test_a_kernel_gets_the_alignment_that_it_asks_for(ops):
    for start in range(8):
        assert_array_equal(ops.aligned_copy(X.ravel()[start:]), X.ravel()[start:])


def test_the_library_runs_in_bfloat16_and_under_the_policy():
    library, x = opforge.numpy.load(), X.astype(ml_dtypes.bfloat16)
    with opforge.trace() as calls:
        out = library.rms_norm(x, np.broadcast_to(x[0, 0], 4))

    assert out.dtype == x.dtype and ran(calls) == ["rms_norm vendor.cpu"]
    assert_allclose(out.astype(float), -5 * X / np.sqrt((X * X).mean(1, keepdims=True)), 2e-2)
    assert opforge.which(library.rms_norm, x, x[0]).impl == "vendor.cpu"
    assert "eps" in inspect.signature(library.rms_norm).parameters
    with opforge.policy(deny="cpu"), pytest.raises(opforge.Error, match="written for PyTorch"):
        library.rms_norm(x, x[0])


def test_a_scalar_is_a_tensor_with_no_axes_and_a_class_is_a_dtype(ops):
    x = X.astype(ml_dtypes.bfloat16)

    assert ops.add_relu(X.sum(), X.max()) == 12
    assert opforge.numpy.load().decode_linear(x[:1], x, out_dtype=np.float32).dtype == np.float32


def test_a_missing_or_surplus_argument_is_pythons_error(ops):
    for args in ([], [X, None, "sum", True]):
        with pytest.raises(TypeError, match=r"reduce_rows\(\) (missing|takes)"):
            ops.reduce_rows(*args)


def test_a_repeated_call_is_not_planned_again(ops):
    weight = X.copy()
    ops.step(weight, X, 1)
    before = opforge.cache_info()
    ops.step(weight, X, 2)

    assert opforge.cache_info()[:2] == (before.hits + 1, before.misses)


def test_lists_and_optional_bounded_and_saved_outputs(ops):
    assert_array_equal(ops.blend((X, X[::-1]), [1, -2.0]), X - 2 * X[::-1])
    assert ops.row_max(X)[1] is None
    assert ops.row_max(X, np.True_)[1].tolist() == [3, 3, 3]
    assert ops.scaled_positives(X[1]).tolist() == [2, 4]


def test_an_output_keeps_its_inputs_memory_format(ops):
    out = ops.add_relu(np.asfortranarray(X), X)

    assert out.flags.f_contiguous and out.flags.writeable
    assert_array_equal(out, np.maximum(2 * X, 0))


def test_a_seed_comes_from_numpys_generator(ops):
    ones = np.ones(200, np.float32)
    np.random.seed(0)
    first, second = ops.dropout(ones, 0.5), ops.dropout(ones, 0.5)
    np.random.seed(0)

    assert (first != second).any()
    assert_array_equal(ops.dropout(ones, 0.5), first)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("checked_sqrt", [X], "failed in the launch of vendor.cpu: a value is negative"),
        ("checked_sqrt", [X.astype(">f4")], "x must be float32"),
        ("checked_sqrt", [np.array(["a"])], "x must be float32"),
        ("checked_sqrt", [[1.0]], "x must be Tensor, not list"),
        ("step", [np.broadcast_to(X, X.shape), X, 1], "weight is overwritten.* read-only"),
        ("step", [X.ravel()[:8], X.ravel()[4:], 1], "weight is overwritten and overlaps change"),
        ("step", [as_strided(X, strides=(0, 4)), X + 1, 1], "weight is overwritten.* broadcast"),
        ("blend", [[X], [X]], r"weights must be list\[float\], not list\[Tensor\]"),
        ("step", [X.sum(), X.sum(), 1], "weight is overwritten.* read-only"),
        ("step", [X, X, 0.5], "count must be int, not float"),
    ],
)
def test_a_bad_call_is_refused(ops, name, args, message):
    with pytest.raises(opforge.Error, match=message):
        getattr(ops, name)(*args)
