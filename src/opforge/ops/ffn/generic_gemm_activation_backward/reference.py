import torch


def generic_gemm_activation_backward(
    dy: torch.Tensor, x: torch.Tensor, activation: str
) -> torch.Tensor:
    if activation == "relu":
        return torch.where(x <= 0, 0, dy)
    gradient: torch.Tensor = torch.ops.aten.gelu_backward(dy, x, approximate="tanh")
    return gradient
