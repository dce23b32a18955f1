"""The library under JAX, on its default device."""

import os
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opforge
import opforge.jax

CASES = pickle.loads(Path(os.environ["RECORDED_CASES"]).read_bytes())
KERNEL = f"vendor.{os.environ['PLATFORM']}"
library = opforge.jax.load()
x, weight = jnp.asarray(np.random.default_rng(0).normal(size=(2, 6, 40)), jnp.float32)
weight = weight[0]


def close(actual, expected, tolerance=1e-4):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert one.shape == other.shape and one.dtype == jnp.asarray(other).dtype
        np.testing.assert_allclose(np.float64(one), np.float64(other), tolerance, tolerance)


def rms_norm(x, weight):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def gradient(function):
    return jax.grad(lambda x, weight: jnp.sin(function(x, weight)).sum(), (0, 1))


@pytest.mark.parametrize("case", CASES, ids=[case["label"] for case in CASES])
def test_it_matches_the_reference(case):
    operator, tensors = getattr(library, case["name"]), case["tensors"]

    def loss(wanted, others):
        outputs = jax.tree.leaves(operator(**others, **wanted, **case["scalars"]))
        return sum(((outputs[i] * w).sum() for i, w in case["weights"].items()), 0.0), outputs

    wanted = {name: tensors[name] for name in case["gradients"]}
    others = {name: tensors[name] for name in tensors.keys() - wanted}
    found, outputs = jax.jit(jax.grad(loss, has_aux=True))(wanted, others)
    close(outputs[: len(case["outputs"])], [*case["outputs"]], 1e-3)
    close(found, case["gradients"], 1e-3)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.jit,
        gradient,
        lambda f: jax.vmap(f, (0, None)),
        lambda f: jax.jit(jax.vmap(gradient(f), (0, None))),
        lambda f: gradient(lambda x, weight: jax.vmap(f, (1, None))(x.T, weight)),
        lambda f: jax.jit(gradient(jax.checkpoint(f))),
        lambda f: gradient(lambda x, w: jax.lax.scan(lambda x, _: (f(x, w), ()), x, length=2)[0]),
    ],
    ids=["eager", "jit", "grad", "vmap", "jit-vmap-grad", "grad-vmap", "checkpoint", "scan"],
)
def test_rms_norm(transform):
    close(transform(library.rms_norm)(x, weight), transform(rms_norm)(x, weight))


def test_bfloat16_and_empty_arrays():
    narrow = library.rms_norm(x.astype(jnp.bfloat16), weight.astype(jnp.bfloat16))
    close(narrow, rms_norm(x, weight).astype(jnp.bfloat16), 3e-2)
    close(gradient(library.rms_norm)(x[:0], weight), (x[:0], weight * 0))


def test_a_trace_and_which_name_the_kernel():
    with opforge.trace() as calls:
        gradient(library.rms_norm)(x, weight)
    assert [(call.op, call.impl) for call in calls] == [
        ("rms_norm", KERNEL),
        ("rms_norm_backward", KERNEL),
    ]
    choice = opforge.which(library.rms_norm, x, weight=weight)
    assert (choice.impl, choice.rejected["reference.torch"]) == (KERNEL, "is written for PyTorch")


def test_the_policy_applies_to_a_call_and_to_its_gradient():
    library.rms_norm(x, weight)
    with opforge.policy(deny=KERNEL), pytest.raises(opforge.Error, match="no implementation can"):
        library.rms_norm(x, weight)
    with opforge.policy(per_op={"rms_norm": "vendor", "rms_norm_backward": "reference"}):
        _, pullback = jax.vjp(library.rms_norm, x, weight)
    with pytest.raises(opforge.Error, match="rms_norm_backward: no implementation can"):
        pullback(x)


def test_adamw_takes_lists_and_a_schedule_that_compiles_once(caplog):
    def expected(param, step, lr):
        mean, square = 0.1 * param / (1 - 0.9**step), 0.001 * param**2 / (1 - 0.999**step)
        return param * (1 - lr * 0.01) - lr * mean / (jnp.sqrt(square) + 1e-8)

    params, zeros = [x, weight], [x * 0, weight * 0]
    for adamw in (library.adamw, jax.jit(library.adamw)):
        adamw(params, params, zeros, zeros, 1, 0.5)
        with jax.log_compiles():
            new, means, _ = adamw(params, params, zeros, zeros, 7, 0.25)
        assert "ompil" not in caplog.text
        close(new, [expected(param, 7, 0.25) for param in params])
        close(means, [0.1 * param for param in params])
    assert not zeros[0].any()


def test_a_donated_argument_is_overwritten_where_it_is():
    given = x + 0
    address = given.unsafe_buffer_pointer()
    scale = jax.jit(lambda x: library.multi_tensor_scale([x], jnp.float32(2)), donate_argnums=0)
    (new,), absent = scale(given)
    close(new, 2 * x)
    assert new.unsafe_buffer_pointer() == address and absent is None


def test_a_dtype_argument():
    narrow = x[:1].astype(jnp.bfloat16), x.astype(jnp.bfloat16)
    assert library.decode_linear(*narrow, out_dtype=jnp.float32).dtype == jnp.float32


def test_indices_have_64_bits_only_if_jax_has_them():
    for enabled, dtype in ((False, jnp.int32), (True, jnp.int64)):
        with jax.enable_x64(enabled):
            _, experts = library.moe_topk(x, 2)
        assert experts.dtype == dtype
        np.testing.assert_array_equal(experts, jax.lax.top_k(x, 2)[1])
