import torch


def geglu_backward(
    dy: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, approximate: str
) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = torch.promote_types(gate.dtype, torch.float32)
    wide, grad = gate.to(dtype), dy.to(dtype)
    grad_gate = torch.ops.aten.gelu_backward(grad, wide, approximate=approximate) * up
    grad_up = grad * torch.nn.functional.gelu(wide, approximate=approximate)
    return grad_gate.to(dy.dtype), grad_up.to(dy.dtype)
