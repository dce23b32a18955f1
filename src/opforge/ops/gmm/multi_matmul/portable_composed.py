"""PyTorch's products, each accumulating onto the last."""

import itertools

import torch


def multi_matmul(
    outs: list[torch.Tensor],
    lefts: list[torch.Tensor],
    rights: list[torch.Tensor],
    terms: list[int],
) -> None:
    pairs = zip(lefts, rights, strict=True)
    for out, count in zip(outs, terms, strict=True):
        for index, (left, right) in enumerate(itertools.islice(pairs, count)):
            out.detach().addmm_(left.detach(), right.detach(), beta=min(index, 1))
