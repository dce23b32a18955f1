"""Calls the library's operators with their own samples."""

import torch

from opforge import ops
from opforge.project.model import open_library
from opforge.quality.cases import make_cases
from opforge.quality.lists import tensors_in

LIBRARY = open_library()


def cases(name, dtype, device="cpu"):
    """An operator's samples as real arguments, the smallest first. Empty ones are left out."""
    contract = LIBRARY.operators[name].contract
    made = make_cases(contract, contract.sample_cases(), dtype, torch.device(device))
    return sorted((case for case in made if contract.leading_tensor(case.args).numel()), key=size)


def size(case):
    return sum(each.numel() for each in tensors_in(case.args))


def loss_epilogue_at_any_size(monkeypatch):
    """Gives the module that decides whether the loss's exponentials are in its product."""
    folder = ops.linear_cross_entropy._opforge_binding.operator.folder
    in_epilogue = folder.module("portable_torch.py").forward.in_epilogue
    for limit in ("MIN_TOKENS", "MIN_WIDTH", "MIN_CLASSES"):
        monkeypatch.setattr(in_epilogue, limit, 0)
    return in_epilogue
