import torch


def reduce_rows(x, bias, mode, *, negate, limit):
    result = x.sum(1) if mode == "sum" else x.mean(1)
    result = result if bias is None else result + bias
    result = -result if negate else result
    return result if limit is None else result.clamp(max=limit), torch.tensor(x.numel())
