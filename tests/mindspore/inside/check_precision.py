"""Calls under MindSpore's mixed precision."""

import contextlib

import mindspore as ms
import numpy as np
import pytest
from modes import Network, as_numpy, close, graph_mode, normal
from operators import extras, library, rms_norm, rms_norm_gradients, typed

from opforge.frameworks.mindspore import compat


class Normed(ms.nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense = ms.nn.Dense(8, 8, weight_init=ms.Tensor(normal(8, 8)), has_bias=False)
        self.weight = ms.Parameter(ms.Tensor(normal(8)), name="weight")

    def construct(self, x):
        return library.rms_norm(self.dense(x), self.weight, 0.25)


@pytest.mark.parametrize(
    ("level", "mode"), [("O1", "eager"), ("O2", "eager"), ("O2", "graph"), ("auto", "eager")]
)
def test_mixed_precision_trains_a_float32_weight(level, mode):
    x = normal(4, 8)
    hidden = x @ normal(8, 8).T

    with graph_mode() if mode == "graph" else contextlib.nullcontext():
        network = ms.amp.auto_mixed_precision(Normed(), level)
        weights = [each for each in network.trainable_params() if each.ndim == 1]
        out, (gradient,) = as_numpy(ms.value_and_grad(network, None, weights)(ms.Tensor(x)))

    assert gradient.dtype == np.float32
    close(out, rms_norm(hidden, normal(8), 0.25), 1e-2)
    close(gradient, rms_norm_gradients(hidden, normal(8), 1, 0.25)[1], 1e-2)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_float16_cell_casts_nothing_behind_the_contracts_back(mode):
    def calls(x):
        wide = x.astype(ms.float64)
        return extras.affine(wide, wide, 0.1), typed.cast(x.astype(ms.float32), ms.float32)

    x = np.float32([1, 2, 3])
    with graph_mode() if mode == "graph" else contextlib.nullcontext():
        affine, cast = as_numpy(Network(calls).to_float(ms.float16)(ms.Tensor(x)))

    assert (affine == 0.1 * np.float64(x) + x).all() and (cast == x).all()


def test_a_cast_that_could_not_be_prevented_is_an_error(monkeypatch):
    monkeypatch.setattr(compat, "_precision", None)
    network = Network(lambda x: extras.aligned_copy(x.astype(ms.float32))).to_float(ms.float16)

    with pytest.raises(RuntimeError, match="has cast an argument since it was checked"):
        as_numpy(network(ms.ops.ones(3)))
