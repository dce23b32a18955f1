"""Runs an operator on DTensors, as an ordinary call on each rank's local tensors.

Along each axis of the mesh, the call is either replicated, which is right for any operator, or
split in one of the ways that its sharding.py declares. Autograd sees the local call, so backward
rules need no declarations.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from opforge.contract import Tensor
from opforge.errors import ArgumentError, Error, check_known
from opforge.frameworks.torch import transforms
from opforge.frameworks.torch.devices import own_dtype, own_value
from opforge.frameworks.torch.runners import as_result
from opforge.project.model import OperatorFolder
from opforge.runtime.adapter import dense_strides

Split = Mapping[str, int]
"""The axis along which each named argument and output is divided. Other arguments stay whole."""
Splits = Callable[[int], list[Split]]
"""Gives the ways to divide a call into this many parts."""


def call(folder: OperatorFolder, op: Callable[..., Any], args: Sequence[Any]) -> Any:
    contract = folder.contract
    if contract.lists:
        raise ArgumentError(
            f"{contract.name} takes a list of tensors, so it cannot take DTensors",
            fix="pass each rank's own shards, from to_local()",
        )
    outputs = dict(zip(contract.outputs, transforms.check(contract, args), strict=True))
    mesh, *others = {arg.device_mesh: None for arg in args if isinstance(arg, DTensor)}
    if others:
        raise ArgumentError(
            f"{contract.name}: the DTensors must be on one device mesh",
            found=", ".join(map(str, [mesh, *others])),
        )
    values = dict(zip(contract.names, args, strict=True))
    tensors = {
        name: value if isinstance(value, DTensor) else DTensor.from_local(value, mesh)
        for name, value in values.items()
        if isinstance(value, torch.Tensor)
    }
    splits = _choose(_declared(folder, args, outputs), tensors, mesh.shape)

    moved, local = {}, dict(values)
    for name, tensor in tensors.items():
        wanted = _placements(splits, name)
        moved[name] = tensor if tensor.placements == wanted else tensor.redistribute(mesh, wanted)
        if any(placement.is_partial() for placement in tensor.placements):
            # On the way back to a Partial, PyTorch 2.9 calls a partial gradient whole without
            # summing it. This step does nothing forwards, and sums backwards.
            moved[name] = moved[name].redistribute(mesh, wanted)
        # What stays whole in a split call gets a share of its gradient from each rank.
        gradient = [
            Partial() if split and name not in split else placement
            for split, placement in zip(splits, wanted, strict=True)
        ]
        local[name] = moved[name].to_local(grad_placements=gradient)
    results = contract.as_outputs(op(*local.values()))

    for name in (contract.names[index] for index in contract.overwritten):
        if name in moved and moved[name] is not tensors[name]:
            is_plain = not isinstance(values[name], DTensor)
            values[name].copy_(moved[name].full_tensor() if is_plain else moved[name])

    def joined(name: str, result: torch.Tensor | None) -> DTensor | None:
        if result is None:
            return None
        shape = result.shape if outputs[name].bounded else torch.Size(outputs[name].shape)
        stride = outputs[name].strides or dense_strides(shape)
        return DTensor.from_local(
            result, mesh, _placements(splits, name), shape=shape, stride=stride
        )

    return as_result(list(map(joined, outputs, results)))


def _declared(folder: OperatorFolder, args: Sequence[Any], outputs: dict[str, Any]) -> Splits:
    """What sharding.py says of one call."""
    contract, file = folder.contract, folder.path / "sharding.py"
    declared = getattr(folder.module(file.name), "splits", None)
    if declared is None or contract.bounded:
        return lambda parts: []
    described = contract.map_tensors(
        lambda tensor: Tensor(tuple(tensor.shape), own_dtype(tensor.dtype)), [*map(own_value, args)]
    )
    values = dict(zip(contract.names, described, strict=True))
    tensors = {contract.names[index]: described[index] for index in contract.tensors} | outputs
    uses = inspect.signature(declared).parameters
    check_known(uses, ["parts", *values], f"{file}: splits cannot use {{}}")

    def checked(split: Split) -> Split:
        check_known(split, tensors, f"{file}: splits cannot use {{}}")
        for name in (*outputs, *(contract.names[index] for index in contract.overwritten)):
            if name not in split and tensors[name] is not None:
                raise Error(f"{file}: the split {split} leaves out {name}, which is written")
        present = {name: axis for name, axis in split.items() if tensors[name] is not None}
        for name, axis in present.items():
            if not -tensors[name].ndim <= axis < tensors[name].ndim:
                raise Error(f"{file}: {name} is {tensors[name]}, so it has no axis {axis}")
        return {name: axis % tensors[name].ndim for name, axis in present.items()}

    def into(parts: int) -> list[Split]:
        available = {"parts": parts, **values}
        return [*map(checked, declared(**{use: available[use] for use in uses}))]

    return into


def _choose(
    splits_into: Splits, tensors: Mapping[str, DTensor], mesh: Sequence[int]
) -> list[Split]:
    """For each axis of the mesh, the split that communicates least. An empty one replicates."""
    chosen: list[Split] = []
    for axis, ranks in enumerate(mesh):

        def traffic(split: Split, axis: int = axis) -> Any:
            return sum(
                tensor.numel()
                for name, tensor in tensors.items()
                if tensor.placements[axis] not in (Replicate(), *_placements([split], name))
            )

        def can_divide_again(split: Split, ranks: int = ranks) -> bool:
            before = [size for size, each in zip(mesh, chosen, strict=False) if each == split]
            return not before or split in splits_into(math.prod(before) * ranks)

        chosen.append(min([{}, *filter(can_divide_again, splits_into(ranks))], key=traffic))
    return chosen


def _placements(splits: Sequence[Split], name: str) -> tuple[Placement, ...]:
    return tuple(Shard(split[name]) if name in split else Replicate() for split in splits)
