"""Calls the library's operators with their own samples."""

import torch

from opforge.project.model import open_library
from opforge.quality.cases import make_cases

LIBRARY = open_library()


def cases(name, dtype, device="cpu"):
    """An operator's samples as real arguments, the smallest first. Empty ones are left out."""
    contract = LIBRARY.operators[name].contract
    made = make_cases(contract, contract.sample_cases(), dtype, torch.device(device))
    return sorted((case for case in made if case.args[contract.leading].numel()), key=size)


def size(case):
    return sum(each.numel() for each in case.args if torch.is_tensor(each))
