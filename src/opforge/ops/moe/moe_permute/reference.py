import torch

from ...index_checks import in_range


def moe_permute(
    x: torch.Tensor, expert_ids: torch.Tensor, num_experts: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    valid = in_range("expert_ids", expert_ids, num_experts).flatten()
    experts, order = expert_ids.flatten().long().where(valid, num_experts).sort(stable=True)
    numbers = torch.arange(len(order), dtype=torch.int32, device=x.device)
    row_index = torch.empty_like(numbers).scatter(0, order, numbers).where(valid, -1)
    every_expert = torch.arange(num_experts, device=x.device)
    offsets = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
    tokens = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    rows = tokens[order // max(expert_ids.shape[-1], 1)].where(valid[order, None], 0)
    return rows, row_index.reshape(expert_ids.shape), offsets
