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
        own_lefts, own_rights = zip(*itertools.islice(pairs, count), strict=True)
        out.copy_(torch.cat(own_lefts, 1) @ torch.cat(own_rights))
