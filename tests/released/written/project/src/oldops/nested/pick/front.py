import torch


def pick(op, x, index, *args, **kwargs):
    return op(x, torch.tensor(index, dtype=torch.int32), *args, **kwargs)
