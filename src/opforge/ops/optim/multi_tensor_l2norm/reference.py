import torch


def multi_tensor_l2norm(
    tensors: list[torch.Tensor], per_tensor: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    # On a CPU, sum is more accurate than vector_norm, whose error grows with the length.
    squares = torch.stack([tensor.to(wide).square().sum() for tensor in tensors])
    return _root(squares.sum()), _root(squares) if per_tensor else None


def _root(squares: torch.Tensor) -> torch.Tensor:
    """With a gradient of zero at zero, as vector_norm has."""
    zero = squares == 0
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)
