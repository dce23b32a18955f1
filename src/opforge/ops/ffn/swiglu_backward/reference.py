import torch


def swiglu_backward(
    dy: torch.Tensor, gate: torch.Tensor, up: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    wide = gate.to(torch.promote_types(gate.dtype, torch.float32))
    opening = torch.sigmoid(wide)
    passed = dy * opening
    return (passed * up * (1 + wide * (1 - opening))).to(dy.dtype), (passed * wide).to(dy.dtype)
