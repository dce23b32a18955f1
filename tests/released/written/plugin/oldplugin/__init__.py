from pathlib import Path

import opforge

HERE = Path(__file__).parent


def rms_norm(x, weight, eps):
    return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def plan(x, weight, eps):
    fits = x.dtype == opforge.float64 and x.strides[-1] == 1 and x.shape[-1] > 0
    return None if fits else "takes dense rows of float64"


def register():
    opforge.register("rms_norm", "vendor.python", rms_norm, platform="cpu", plan=plan)
    opforge.register("rms_norm", "vendor.source", HERE / "source.cc", platform="cpu")
    opforge.register("opforge::rms_norm", "vendor.finished", HERE / "finished.so", platform="cpu")
