"""Backward compatibility: an implementation may be older than an operator's last parameters.

It then takes only the calls that leave those at their defaults, and is not given them. Here
`count` is always how many of the contract's parameters an implementation takes.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from opforge.contract import Contract
from opforge.contract.signature import NO_DEFAULT
from opforge.project.model import LIBRARY_ROOT, OperatorFolder

_FIRST_RELEASED = {
    "adamw": 11,
    "add_rms_norm": 4,
    "add_rms_norm_backward": 5,
    "all_gather_matmul": 5,
    "attention": 5,
    "attention_backward": 8,
    "decode_attention": 8,
    "decode_gated_linear": 10,
    "decode_linear": 12,
    "geglu": 3,
    "geglu_backward": 4,
    "generic_gemm": 9,
    "generic_gemm_activation_backward": 3,
    "grouped_matmul": 3,
    "grouped_matmul_backward": 3,
    "layer_norm": 4,
    "layer_norm_backward": 4,
    "linear_cross_entropy": 5,
    "linear_cross_entropy_backward": 8,
    "linear_cross_entropy_bias_backward": 13,
    "linear_cross_entropy_logits_backward": 4,
    "linear_log_probs": 11,
    "linear_log_probs_backward": 12,
    "linear_swiglu": 3,
    "lora_down": 4,
    "lora_swiglu": 7,
    "lora_swiglu_backward": 10,
    "matmul_all_reduce": 3,
    "matmul_reduce_scatter": 5,
    "matmul_reduce_scatter_backward": 6,
    "moe_permute": 3,
    "moe_topk": 3,
    "moe_topk_backward": 4,
    "moe_unpermute": 3,
    "moe_unpermute_backward": 4,
    "multi_matmul": 4,
    "multi_tensor_l2norm": 2,
    "multi_tensor_scale": 3,
    "paged_attention": 6,
    "quantize": 3,
    "quantize_swiglu": 6,
    "quantize_transpose": 7,
    "quantized_linear": 6,
    "rms_norm": 3,
    "rms_norm_backward": 4,
    "rope": 6,
    "rope_backward": 6,
    "rope_cache": 13,
    "rope_matrix": 4,
    "rope_matrix_backward": 4,
    "sample": 9,
    "scaled_matmul": 7,
    "swiglu": 2,
    "swiglu_backward": 3,
    "swiglu_linear_backward": 4,
    "swiglu_recompute_backward": 3,
}
"""The library's parameter counts at each operator's first release. `*args` in a plugin does not
show which contract it was written for, so it is taken to mean that one."""


def first_released(folder: OperatorFolder) -> int | None:
    return _FIRST_RELEASED.get(folder.name) if folder.project.root == LIBRARY_ROOT else None


def counts(contract: Contract, first: int | None = None) -> range:
    """Every count that an earlier form of this contract can have had, and then its own."""
    required = (i for i, p in enumerate(contract.parameters, start=1) if p.default is NO_DEFAULT)
    return range(max(first or 0, *required), len(contract.parameters) + 1)


def earlier(contract: Contract, count: int) -> Contract:
    """The contract as it once was, fit only to give its signature and header."""
    shorter = copy.copy(contract)
    shorter.parameters = contract.parameters[:count]
    return shorter


def why_too_old(contract: Contract, count: int, values: Sequence[Any]) -> str | None:
    for parameter, value in zip(contract.parameters[count:], values[count:], strict=True):
        if not parameter.is_default(value):
            return (
                f"was written without {parameter.name}, so it takes only "
                f"{parameter.name}={parameter.default!r}"
            )
    return None


class Callee:
    """A Python function that takes some of a contract's parameters, and perhaps its outputs.

    It takes those that it cannot be called without, and after them those that it names.
    `variadic` is the least that `*args` or `**kwargs` stands for. A file in the operator's folder,
    unlike a plugin, is `kept_up` with op.py: if it has a place for every parameter, it takes them
    all whatever it calls them.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        folder: OperatorFolder,
        kept_up: bool,
        with_outputs: bool = False,
        variadic: int | None = None,
    ) -> None:
        self._function = function
        self._contract = contract = folder.contract
        self._with_outputs = with_outputs
        self._kept_up = kept_up
        first = None if kept_up else first_released(folder)
        variadic = variadic or first or len(contract.parameters)
        self.count = self._find_count(counts(contract, first), variadic)

    def __call__(self, *args: Any) -> Any:
        """Is given all of the contract's arguments, then any outputs."""
        return self._invoke(self._function, self.count, args)

    def direct(self) -> Callable[..., Any]:
        """The function itself, if calling this would only pass the arguments on."""
        parameters = self._contract.parameters
        by_position = self._with_outputs or not parameters[-1].keyword_only
        return self._function if by_position and self.count == len(parameters) else self

    def _invoke(self, function: Callable[..., Any], count: int, args: Sequence[Any]) -> Any:
        if self._with_outputs:
            return function(*args[:count], *args[len(self._contract.parameters) :])
        return self._contract.invoke(function, args[:count])

    def _find_count(self, possible: range, variadic: int) -> int:
        contract = self._contract
        try:
            signature = inspect.signature(self._function)
        except ValueError:  # Compiled functions may have none.
            return max(variadic, possible[0])
        names = contract.names + (contract.outputs + contract.sizes) * self._with_outputs

        def receivers(count: int) -> Any:
            """For each of the function's parameters, the name of what it would be given."""
            try:
                return self._invoke(signature.bind, count, names).arguments
            except TypeError:
                return None

        def is_meant(count: int) -> bool:
            name, given = contract.names[count - 1], receivers(count)
            if given is None:
                return False
            receiver = next((own for own, value in given.items() if value == name), None)
            if receiver is None:
                return count <= variadic
            return receiver == name or (self._kept_up and count == possible[-1])

        # If nothing fits, the call raises Python's own TypeError, which says what is wrong.
        count = next((each for each in possible if receivers(each) is not None), possible[-1])
        return max([count, *filter(is_meant, range(count + 1, possible.stop))])
