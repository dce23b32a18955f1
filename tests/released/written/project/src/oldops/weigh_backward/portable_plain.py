import torch

from opforge import float64

STRIDED = True


def plan(dy, slope):
    return "has no float64 variant" if dy.dtype == float64 else None


def launch(dy, slope, out):
    torch.mul(dy, slope, out=out)
