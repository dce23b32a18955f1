import torch


def geglu(gate: torch.Tensor, up: torch.Tensor, approximate: str) -> torch.Tensor:
    return torch.nn.functional.gelu(gate, approximate=approximate) * up
