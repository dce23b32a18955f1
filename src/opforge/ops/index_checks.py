"""Index checks for PyTorch code. Only the CPU makes them: a GPU would make the host wait."""

import torch

from opforge import Error
from opforge.frameworks.torch import compat


def is_readable(tensor: torch.Tensor) -> bool:
    return (
        tensor.device.type == "cpu"
        and not torch.compiler.is_compiling()
        and not compat.is_fake(tensor)
    )


def in_range(
    name: str, indices: torch.Tensor, count: int, used: torch.Tensor | bool = True
) -> torch.Tensor:
    """Which indices are in [0, count). On the CPU, a used one that is not raises."""
    inside = (indices >= 0) & (indices < count)
    if is_readable(indices) and (wrong := ~inside & used).any():
        where = wrong.nonzero()[0].tolist()
        raise Error(
            f"{name} is out of range",
            needs=f"values from 0 to {count - 1}",
            found=f"{indices[tuple(where)].item()} at {where}",
        )
    return inside
