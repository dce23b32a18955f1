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
    splits = _choose(_Splits(folder, values, outputs), tensors, mesh.shape)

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


class _Splits:
    """What sharding.py says of one call."""

    def __init__(
        self, folder: OperatorFolder, values: Mapping[str, Any], outputs: Mapping[str, Tensor]
    ) -> None:
        contract = folder.contract
        self._file = folder.path / "sharding.py"
        declared = getattr(folder.module(self._file.name), "splits", None)
        self._function = None if contract.bounded else declared
        self._values = {
            name: Tensor(tuple(value.shape), own_dtype(value.dtype))
            if isinstance(value, torch.Tensor)
            else own_value(value)
            for name, value in values.items()
        }
        self._tensors = {
            **{contract.names[i]: self._values[contract.names[i]] for i in contract.tensors},
            **outputs,
        }
        self._written = [*outputs, *(contract.names[index] for index in contract.overwritten)]

    def into(self, parts: int) -> list[Split]:
        if self._function is None:
            return []
        available = {"parts": parts, **self._values}
        uses = inspect.signature(self._function).parameters
        check_known(uses, available, f"{self._file}: splits cannot use {{}}")
        return list(map(self._checked, self._function(**{use: available[use] for use in uses})))

    def _checked(self, split: Split) -> Split:
        check_known(split, self._tensors, f"{self._file}: splits cannot use {{}}")
        for name in self._written:
            if name not in split and self._tensors[name] is not None:
                raise Error(f"{self._file}: the split {split} leaves out {name}, which is written")
        axes = {}
        for name, axis in split.items():
            if (tensor := self._tensors[name]) is None:
                continue
            if not -tensor.ndim <= axis < tensor.ndim:
                raise Error(f"{self._file}: {name} is {tensor}, so it has no axis {axis}")
            axes[name] = axis % tensor.ndim
        return axes


def _choose(splits: _Splits, tensors: Mapping[str, DTensor], mesh: Sequence[int]) -> list[Split]:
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
            return not before or split in splits.into(math.prod(before) * ranks)

        chosen.append(min([{}, *filter(can_divide_again, splits.into(ranks))], key=traffic))
    return chosen


def _placements(splits: Sequence[Split], name: str) -> tuple[Placement, ...]:
    return tuple(Shard(split[name]) if name in split else Replicate() for split in splits)
