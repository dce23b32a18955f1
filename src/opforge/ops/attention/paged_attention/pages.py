"""Looks up a block table in PyTorch."""

import torch

from ...index_checks import in_range


def readable_tokens(
    cache: torch.Tensor, block_table: torch.Tensor, seq_lens: torch.Tensor
) -> torch.Tensor:
    """[B, blocks, block_size]: which tokens count. On the CPU, a bad length or block raises."""
    count, block_size = block_table.shape[1], cache.shape[1]
    in_range("seq_lens", seq_lens, count * block_size + 1)
    positions = torch.arange(count * block_size, device=cache.device).view(count, block_size)
    used = positions < seq_lens[:, None, None]
    return used & in_range("block_table", block_table, len(cache), used[..., 0])[..., None]
