"""PyTorch's vectorised derivatives, to go with generic_gemm's vendor.aten."""

import torch

PLATFORMS = ("cpu",)


def launch(dy: torch.Tensor, x: torch.Tensor, activation: str, out: torch.Tensor) -> None:
    if activation == "relu":
        torch.ops.aten.threshold_backward.grad_input(dy, x, 0, grad_input=out)
    else:
        torch.ops.aten.gelu_backward.grad_input(dy, x, approximate="tanh", grad_input=out)
