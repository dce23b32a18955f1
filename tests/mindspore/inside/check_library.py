"""Replays the calls that test_operators.py recorded from the PyTorch references."""

import os
import pickle
from pathlib import Path

import mindspore as ms
import pytest
from modes import close, run

import opforge.mindspore

CASES = pickle.loads(Path(os.environ["RECORDED_CASES"]).read_bytes())
library = opforge.mindspore.load()


@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.parametrize("case", CASES, ids=[case["label"] for case in CASES])
def test_it_matches_the_reference(case, mode):
    operator, scalars = getattr(library, case["name"]), case["scalars"]
    names, weights = tuple(case["tensors"]), tuple(case["weights"])
    wanted = tuple(names.index(name) for name in case["gradients"])

    def forward(*tensors):
        arguments = {names[index]: tensors[index] for index in range(len(names))}
        outputs = operator(**arguments, **scalars)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def loss(*tensors):
        outputs, total = forward(*tensors), 0
        for index in range(len(weights)):
            total = total + (outputs[weights[index]] * tensors[len(names) + index]).sum()
        return total

    tensors = case["tensors"].values()
    for actual, expected in zip(run(mode, forward, *tensors), case["outputs"], strict=True):
        close(actual, expected, 1e-3)
    if wanted:
        found = run(mode, ms.grad(loss, wanted), *tensors, *case["weights"].values())
        found = found if isinstance(found, list) else [found]
        for actual, expected in zip(found, case["gradients"].values(), strict=True):
            close(actual, expected, 1e-3)
