"""The logits and gradients with everything held at once, for the references."""

import torch

from .contract import split_saved


def logits_of(
    rows: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
) -> torch.Tensor:
    logits = (rows @ weight.T).to(torch.promote_types(rows.dtype, torch.float32))
    if bias is not None:
        logits = logits + bias
    if scale != 1:
        logits = logits * scale
    return logits if soft_cap is None else soft_cap * (logits / soft_cap).tanh()


def reduced(values: torch.Tensor, kept: torch.Tensor, reduction: str) -> torch.Tensor:
    if reduction == "none":
        return values
    return values.sum() / kept.sum() if reduction == "mean" else values.sum()


def entropy_of(logits: torch.Tensor) -> torch.Tensor:
    logs = logits.log_softmax(-1)
    return -(logs.exp() * logs.clamp(min=torch.finfo(logs.dtype).min)).sum(-1)


def has_near_tie(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
) -> torch.Tensor:
    """For each token, whether rounding may decide which logit is the largest."""
    logits = logits_of(hidden.float(), weight.float(), bias, scale, soft_cap)
    rounding = 2**-6 * logits_of(hidden.float().abs(), weight.float().abs(), None, abs(scale), None)
    return (logits + rounding >= (logits - rounding).amax(-1, keepdim=True)).sum(-1) > 1


def loss_slope(
    logits: torch.Tensor,
    target: torch.Tensor,
    normaliser: torch.Tensor,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> torch.Tensor:
    """Of each row's loss, by its logits [tokens, classes]."""
    classes = logits.shape[1]
    slope = (logits - normaliser).exp()
    if z_loss:
        slope = slope * (1 + 2 * z_loss * normaliser)
    chosen = target.reshape(-1, 1) == torch.arange(classes, device=target.device)
    return slope - ((1 - label_smoothing) * chosen.to(slope.dtype) + label_smoothing / classes)


def following(given: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    """A column of a forward call's results. They arrive as constants, but have slopes."""
    return given.reshape(-1, 1) + (live - live.detach()).reshape(-1, 1)


def before_cap(slope: torch.Tensor, logits: torch.Tensor, soft_cap: float | None) -> torch.Tensor:
    return slope if soft_cap is None else slope * (1 - (logits / soft_cap).square())


def products(
    slope: torch.Tensor, rows: torch.Tensor, weight: torch.Tensor, frozen_weight: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradients of the rows, weight and bias, from that of their product."""
    slope = slope.to(rows.dtype)
    return slope @ weight, weight[:0].detach() if frozen_weight else slope.T @ rows, slope.sum(0)


def saved(
    logits: torch.Tensor,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
    precompute: str,
    *terms: float,
) -> torch.Tensor:
    """A forward call's last output."""
    logits = logits.detach()
    if precompute == "none":
        return logits.logsumexp(-1)
    logits = logits.reshape(target.numel(), len(weight))
    normaliser = logits.logsumexp(1, keepdim=True)
    slope = before_cap(loss_slope(logits, target, normaliser, *terms), logits, soft_cap)
    slope = slope * (target != ignore_index).reshape(-1, 1)
    # As the kernels do, it rounds the slope but not the sums.
    slope = slope.to(hidden.dtype).to(slope.dtype) * scale
    rows = hidden.detach().reshape(len(slope), weight.shape[1]).to(slope.dtype)
    wide = weight.detach().to(slope.dtype)
    of_rows, of_weight, of_bias = products(slope, rows, wide, precompute != "all")
    parts = of_weight, of_rows, *([of_bias] if precompute == "all" and bias is not None else [])
    return torch.cat([each.flatten() for each in (*parts, normaliser)])


def gradients(
    dloss: torch.Tensor,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    normaliser: torch.Tensor,
    ignore_index: int,
    reduction: str,
    frozen_weight: bool,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
    label_smoothing: float,
    z_loss: float,
    precomputed: str,
) -> tuple[torch.Tensor, ...]:
    """Of hidden, weight and, if it can be known, bias."""
    rows, kept = hidden.reshape(target.numel(), weight.shape[1]), target != ignore_index
    share = dloss / kept.sum().clamp(min=1) if reduction == "mean" else dloss
    upstream = torch.where(kept, share, 0).reshape(-1, 1)
    if precomputed != "none":
        known = split_saved(normaliser, hidden, weight, bias, precomputed)
        by_row = upstream if reduction == "none" else share
        of_rows = (known.grad_hidden * by_row).view(hidden.shape)
        of_weight = weight[:0].detach() if frozen_weight else known.grad_weight * share
        of_bias = [] if known.grad_bias is None else [known.grad_bias * share]
        return tuple(each.to(hidden.dtype) for each in (of_rows, of_weight, *of_bias))
    logits = logits_of(rows, weight, bias, scale, soft_cap)
    normaliser = following(normaliser, logits.logsumexp(1))
    slope = loss_slope(logits, target, normaliser, label_smoothing, z_loss)
    slope = before_cap(slope, logits, soft_cap) * (upstream.to(slope.dtype) * scale)
    of_rows, *others = products(slope, rows, weight, frozen_weight)
    return of_rows.view(hidden.shape), *others
