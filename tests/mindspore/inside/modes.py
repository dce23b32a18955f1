"""The ways in which MindSpore runs a function. These checks run in its own environment."""

import contextlib

import mindspore as ms
import numpy as np
import pytest

every_mode = pytest.mark.parametrize("mode", ["eager", "jit", "graph"])
compiled_modes = pytest.mark.parametrize("mode", ["jit", "graph"])


class Network(ms.nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, *args):
        return self.function(*args)


@contextlib.contextmanager
def graph_mode():
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        yield
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)


def run(mode, function, *args):
    """Call a function, compiled afresh unless the mode is eager, and wait for its results."""
    args = [ms.Tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    if mode == "graph":
        with graph_mode():
            return as_numpy(Network(function)(*args))
    if mode != "eager":
        function = ms.jit(function, capture_mode="ast" if mode == "jit" else mode)
    return as_numpy(function(*args))


def as_numpy(result):
    if isinstance(result, tuple | list):
        return [as_numpy(item) for item in result]
    if not isinstance(result, ms.Tensor):
        return result
    return (result.astype(ms.float32) if result.dtype == ms.bfloat16 else result).asnumpy()


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def close(actual, expected, tolerance=1e-4):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
