import torch


def multi_tensor_scale(
    tensors: list[torch.Tensor], scale: torch.Tensor, found_inf: torch.Tensor | None
) -> None:
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    for tensor in tensors:
        tensor.copy_(tensor.to(wide) * scale)
        if found_inf is not None:
            found_inf.masked_fill_(~tensor.isfinite().all(), 1)
