"""The operators that the checks call, and NumPy's answers for rms_norm."""

from pathlib import Path

import numpy as np

import opforge
import opforge.mindspore

TESTS = Path(__file__).resolve().parents[2]
library = opforge.mindspore.load()
probe = opforge.mindspore.load(TESTS / "projects/probe")
typed = opforge.mindspore.load(TESTS / "projects/typed")
extras = opforge.mindspore.load(TESTS / "mindspore/project")


def rms_norm(x, weight, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def rms_norm_gradients(x, weight, grad, eps):
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    scaled = grad * weight
    grad_x = scale * (scaled - x * scale**2 * (scaled * x).mean(-1, keepdims=True))
    return grad_x, (grad * x * scale).sum(0)
