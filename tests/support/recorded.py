"""Records calls of the library's references, for an environment with no torch to replay."""

import itertools
import pickle

import numpy as np
import torch

import opforge
from opforge import platforms
from opforge.project.model import open_library
from opforge.quality.cases import make_cases


def record_library(path, platform="cpu", samples_each=2):
    """The first samples of each operator with a general kernel and no list. Gives `path`."""
    recorded = []
    for folder in open_library().operators.values():
        if platform in folder.kernels(platforms.get(platform)) and not folder.contract.lists:
            contract = folder.contract
            dtype = opforge.float32 if opforge.float32 in contract.dtypes else contract.dtypes[0]
            made = make_cases(contract, contract.sample_cases(), dtype, torch.device("cpu"))
            cases = itertools.islice(filter(_is_portable, made), samples_each)
            recorded += [_record(folder, case, number) for number, case in enumerate(cases)]
    assert {"rms_norm", "rope_matrix"} <= {case["name"] for case in recorded}
    with open(path, "wb") as file:
        _PortablePickler(file).dump(recorded)
    return path


def _is_portable(case):
    """NumPy, which carries the samples, has neither bfloat16 nor FP8, nor PyTorch's dtypes."""
    tensors = [arg for arg in case.args if torch.is_tensor(arg) and arg.is_floating_point()]
    narrow = any(tensor.element_size() < 4 for tensor in tensors)
    return not narrow and not any(isinstance(arg, torch.dtype) for arg in case.args)


def _record(folder, case, number):
    """One call, with the reference's outputs and the gradients that have rules."""
    contract = folder.contract
    values = dict(zip(contract.names, case.args, strict=True))
    tensors = {name: value for name, value in values.items() if torch.is_tensor(value)}
    ruled = {target for rule in contract.rules for target in rule.targets}
    wanted = [contract.names[i] for i in case.differentiable if contract.names[i] in ruled]
    for name in wanted:
        tensors[name].requires_grad_()
    outputs = getattr(folder.module("reference.py"), folder.name)(**values)
    outputs = (outputs if isinstance(outputs, tuple) else (outputs,))[: len(contract.returned)]
    weights = {i: torch.randn_like(out) for i, out in enumerate(outputs) if out.requires_grad}
    loss = sum((outputs[index] * weight).sum() for index, weight in weights.items())
    gradients = torch.autograd.grad(loss, [tensors[name] for name in wanted]) if wanted else ()
    return {
        "name": folder.name,
        "label": f"{folder.name}-{number}",
        "scalars": {name: value for name, value in values.items() if name not in tensors},
        "tensors": tensors,
        "outputs": outputs,
        "weights": weights,
        "gradients": dict(zip(wanted, gradients, strict=True)),
    }


class _PortablePickler(pickle.Pickler):
    """Writes tensors in a way that another major version of NumPy can read."""

    def reducer_override(self, value):
        if not torch.is_tensor(value):
            return NotImplemented
        array = value.detach().contiguous().numpy()
        return np.ndarray, (array.shape, array.dtype.name, bytearray(array.tobytes()))
