import torch


def lora_down(
    x: torch.Tensor, a: list[torch.Tensor], b: list[torch.Tensor], scale: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    stacked_a = torch.cat(a).to(x.dtype)
    stacked_b = torch.cat([a[0].new_empty(0, len(a[0])), *b]).to(x.dtype)
    return scale * (x @ stacked_a.T), stacked_a, stacked_b
