"""Every kind of argument and result under JAX, on two CPU devices."""

import importlib.util
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import opforge
import opforge.jax

ops = opforge.jax.load(os.environ["PROJECT"])
x = jnp.array([[1.0, -2.0, 3.0], [-4.0, 6.0, 5.0]])
modes = pytest.mark.parametrize("mode", [lambda f: f, jax.jit], ids=["eager", "jit"])


def test_there_is_no_torch():
    assert importlib.util.find_spec("torch") is None


@modes
def test_a_list_and_its_gradients(mode):
    def total(xs):
        return ops.blend(xs, [0.5, -2]).sum()

    value, gradients = mode(jax.value_and_grad(total))((x, x * x))
    assert_allclose(value, (0.5 * x - 2 * x * x).sum())
    assert_allclose(gradients, [np.full(x.shape, 0.5), np.full(x.shape, -2)])


def test_an_optional_output():
    assert ops.row_max(x)[1] is None
    values, places = jax.vmap(lambda row: ops.row_max(row, with_arg=True))(x)
    assert (values.tolist(), places.tolist()) == ([3, 6], [2, 1])


def test_optional_text_and_keyword_only_arguments():
    result, count = ops.reduce_rows(np.array(x), None, "mean", negate=True)
    assert_allclose(result, -x.mean(1), 1e-6)
    assert count == 6


def test_a_memory_format_is_followed_but_never_chosen():
    assert_allclose(ops.add_relu(x.T, x.T), jax.nn.relu(2 * x.T))
    with pytest.raises(opforge.Error, match=r"(?s)cannot be called from JAX.*dim_order=\(1, 0\)"):
        ops.polynomial(x, turned=True)


@modes
def test_state_is_returned_and_no_gradient_flows_through_it(mode):
    def twice(x, gain):
        first, gain = ops.adapt(x, gain)
        second, _ = ops.adapt(x, gain)
        return (first + second).sum()

    gain = jnp.ones_like(x)
    assert_allclose(mode(jax.grad(twice))(x, gain), 1 + (0.9 + 0.1 * x), 1e-6)
    assert (gain == 1).all()
    with pytest.raises(opforge.Error, match="gain is overwritten, so it has no gradient"):
        mode(jax.grad(twice, 1))(x, gain)


def test_an_argument_that_is_also_read_keeps_its_value():
    assert_allclose(jax.jit(lambda x: ops.step(x, x, 2) + x)(x), 1.5 * x)


def test_a_key_is_a_seed_and_the_backward_pass_has_the_same_one():
    ones, key = jnp.ones(400), jax.random.key(1)
    out = ops.dropout(ones, 0.5, key)
    assert 150 < (out == 0).sum() < 250
    assert_allclose(
        jax.jit(jax.grad(lambda x, key: ops.dropout(x, 0.5, key).sum()))(ones, key), out
    )
    assert_allclose(ops.dropout(ones, 0.5, jax.random.PRNGKey(1)), out)
    first, second = jax.vmap(lambda key: ops.dropout(ones, 0.5, key))(jax.random.split(key))
    assert (first != second).any()
    with pytest.raises(opforge.Error, match=r"seed=jax\.random\.key"):
        ops.dropout(ones, 0.5)


def test_a_bounded_output_is_cut_outside_jit_only():
    assert ops.positives(x[0]).tolist() == [1, 3]
    for transformed in (jax.jit(ops.positives), lambda row: jax.vmap(ops.positives)(row[None])):
        with pytest.raises(opforge.Error, match="the size of out depends on the data"):
            transformed(x[0])


def test_a_rule_is_given_saved_outputs_and_cut_ones():
    gradient = jax.grad(lambda x: ops.scaled_positives(x).sum())
    assert gradient(x[0]).min() >= (2 + 6) + 100 * 2
    assert gradient(x[0]).max() < 300


def test_launch_only_values_keep_their_64_bits():
    with jax.enable_x64():
        one = jnp.ones(1, jnp.float64)
        assert ops.affine(one, 0 * one, 0.1, [2**40], "é").item() == 0.1 + 2**40 + 2
    assert ops.step(x * 0, x * 2.0**40, 2**40).tolist() == (-x).tolist()


def test_float32_stands_in_for_float64_where_jax_has_none():
    gradient = jax.jit(jax.grad(lambda x, scale: ops.affine(x, jnp.ones_like(x), scale).sum()))
    found = gradient(x, 3)
    assert found.dtype == jnp.float32 and (found == 3).all()
    with jax.enable_x64(), pytest.raises(opforge.Error, match="x must be float64"):
        ops.affine(x, x)


def test_a_rule_made_of_operators_can_be_differentiated_again():
    first = jax.grad(lambda x: (ops.blend([x], [3.0]) ** 2).sum())
    assert_allclose(jax.grad(lambda x: first(x).sum())(x), np.full(x.shape, 18))


@modes
def test_a_missing_rule_is_an_error_only_if_its_gradient_is_needed(mode):
    with pytest.raises(opforge.Error, match=r'(?s)no backward rule for shift.*backward\("shift"\)'):
        mode(jax.grad(lambda x: ops.affine(x, x).sum()))(x)
    unused = jax.grad(lambda x: (x * jax.lax.stop_gradient(ops.affine(x, x))).sum())
    assert_allclose(mode(unused)(x), 2 * x)


def test_a_rule_that_jax_cannot_follow_says_why():
    blend, (rule,) = ops.blend, ops.blend._opforge_binding.contract.rules
    for function, message in [
        (lambda grad, _: [grad.exp()], r"uses \.exp, which JAX's arrays lack"),
        (lambda grad, _: [grad, grad], "a gradient for each of xs"),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(opforge.Error, match=message):
            patch.setitem(vars(rule), "function", function)
            jax.grad(lambda x: blend([x], [1.0]).sum())(x)


@modes
def test_a_failed_launch_has_our_message(mode):
    message = "checked_sqrt failed in the launch of vendor.cpu: a value is negative"
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        mode(ops.checked_sqrt)(x).block_until_ready()
    assert_allclose(mode(ops.checked_sqrt)(x * x), abs(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.add_relu(x, x[0]), "y must have the shape of x"),
        (lambda: jax.jit(ops.add_relu)(x, x.astype(jnp.float16)), "y must be float32"),
        (lambda: ops.add_relu(x, 1.0), "y must be Tensor, not float"),
        (lambda: ops.add_relu(x, jax.random.key(0)), "y must be float32"),
        (lambda: ops.blend([x, None], [1, 2]), r"xs\[1\] must be Tensor, not NoneType"),
        (lambda: ops.blend([], []), "xs is empty"),
        (lambda: jax.jit(ops.row_max)(x, True), "with_arg must be a Python bool.*static_argnames"),
        (lambda: jax.jit(ops.step)(x, x, 0.5), "count must be int, not float32"),
        (lambda: ops.step(x, x, 2**70), "count does not fit in 64 bits"),
        (lambda: jax.jit(ops.add_relu).trace(x, x).lower(lowering_platforms=("tpu",)), "for tpu"),
    ],
)
def test_a_bad_call_is_refused(call, message):
    with pytest.raises(opforge.Error, match=message):
        call()


def test_jaxs_debugging_switches():
    with jax.disable_jit():
        assert_allclose(ops.checked_sqrt(x * x), abs(x))
    infinite = x * jnp.inf
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="blend"):
        ops.blend([infinite, infinite], [1, -1])


def test_each_device_runs_its_shard_and_a_shared_gradient_is_summed():
    mesh = jax.make_mesh((2,), ("rows",))
    rows = jax.P("rows")

    @jax.shard_map(mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)
    def blend(x, shared):
        return ops.blend([x, shared], [2, 3])

    with jax.set_mesh(mesh):
        arguments = jax.device_put(x, rows), jax.device_put(np.ones((1, 3), np.float32), jax.P())
        assert_allclose(blend(*arguments), 2 * np.array(x) + 3)
        gradients = jax.jit(jax.grad(lambda *both: blend(*both).sum(), (0, 1)))(*arguments)
        assert_allclose(ops.checked_sqrt(arguments[0] ** 2), abs(np.array(x)))
    assert [np.unique(np.array(each)).tolist() for each in gradients] == [[2], [6]]


def test_a_kernel_that_is_registered_later_takes_over():
    ops.aligned_copy(x)
    source = Path(os.environ["PROJECT"], "src/myops/aligned_copy/cpu.cc")
    opforge.register("myops::aligned_copy", "vendor.later", source, platform="cpu")
    with opforge.trace() as calls:
        assert_allclose(ops.aligned_copy(x), x)
    assert [call.impl for call in calls] == ["vendor.later"]
