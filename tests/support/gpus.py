"""What the GPU under test is."""

import torch


def is_hopper(device="cuda"):
    """AMD's gfx9 devices also report a capability of 9."""
    return device == "cuda" and not torch.version.hip and torch.cuda.get_device_capability()[0] == 9
