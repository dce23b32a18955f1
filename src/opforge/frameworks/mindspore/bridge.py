"""Lays a call out as one of MindSpore's custom operators, for native/aot.cc.

Its inputs are a script, then each tensor and launch-only value that is present.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.common.dtype import TensorType

from opforge.contract import Contract, Tensor
from opforge.contract.signature import Kind
from opforge.errors import Error
from opforge.frameworks.mindspore.calls import MINDSPORE_DTYPES, count_threads
from opforge.runtime import _caller
from opforge.runtime.kernel import Kernel
from opforge.runtime.script import write_script


def input_indices(contract: Contract, values: Sequence[Any]) -> list[int]:
    """The arguments that are inputs. The script holds the others."""
    return [
        index
        for index, parameter in enumerate(contract.parameters)
        if values[index] is not None and (parameter.kind is Kind.TENSOR or parameter.launch_only)
    ]


def make_script(
    contract: Contract,
    values: Sequence[Any],
    outputs: Sequence[Tensor],
    kernels: Mapping[str, Kernel],
) -> Any:
    inputs = input_indices(contract, values)
    script = write_script(contract, values, outputs, kernels, inputs, count_threads(), first_slot=1)
    return ms.Tensor(np.frombuffer(script, np.uint8))


def launch_only_input(kind: Kind, value: Any) -> Any:
    if kind is Kind.STRING:
        return ms.Tensor(np.frombuffer(value.encode() + b"\0", np.uint8))
    return ms.Tensor(np.array(value, np.float64 if kind in (Kind.FLOAT, Kind.FLOATS) else np.int64))


def custom_operator(
    identity: str, made: Sequence[Tensor], backward: Any = None, entry: str = "opforge_aot"
) -> Any:
    """MindSpore takes operators with equal attributes for one, so `identity` tells them apart."""
    if ":" in (bridge := str(_caller.__file__)):
        raise Error(
            "MindSpore cannot load a library whose path has a colon",
            found=bridge,
            fix="install opforge in another folder",
        )
    shapes = _one_or_all([tuple(tensor.shape) for tensor in made])
    # Given a bare dtype, the compiler would make a result with no axes a Python number.
    types = _one_or_all([TensorType(MINDSPORE_DTYPES[tensor.dtype]) for tensor in made])
    operator = ms.ops.Custom(f"{bridge}:{entry}", shapes, types, "aot", bprop=backward)
    return operator.add_prim_attr("opforge", identity)


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)
