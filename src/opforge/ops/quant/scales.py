"""Quantising in plain PyTorch, for the references."""

import torch

SAMPLE_STEP = 32
_LARGEST = {torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344, torch.int8: 127}
_FLOAT32 = torch.finfo(torch.float32)


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.detach().to(torch.promote_types(x.dtype, torch.float32))


def peak_of(x: torch.Tensor, per_row: bool = False) -> torch.Tensor:
    if x.numel() == 0:
        return x.new_zeros((*x.shape[:-1], 1) if per_row else ())
    return x.abs().amax(-1, keepdim=True) if per_row else x.abs().max()


def encode(
    x: torch.Tensor, peak: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    finite, largest = peak.isfinite(), _LARGEST[dtype]
    scale = torch.where(finite, (peak * (1 / largest)).clamp(min=_FLOAT32.tiny), torch.nan)
    codes = torch.where(finite, x * scale.reciprocal(), 0).clamp(-largest, largest)
    return (codes.round() if dtype is torch.int8 else codes).to(dtype).contiguous(), scale


def both_layouts(
    x: torch.Tensor, dtype: torch.dtype, copies: str, headroom: float
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
    peak = peak_of(x)
    if headroom > 1:
        guess = (peak_of(x[::SAMPLE_STEP]) * headroom).clamp(max=_FLOAT32.max)
        peak = torch.maximum(guess, peak)
    rows = x.shape[0]
    # Not by pad, which in PyTorch 2.9 refuses rows of no columns.
    padded, scale = encode(torch.cat((x, x.new_zeros(-rows % 16, x.shape[1]))), peak, dtype)
    codes = None if copies == "transposed" else padded[:rows].clone()
    return codes, None if copies == "plain" else padded.T.contiguous(), scale
