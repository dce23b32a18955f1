"""log_probs: what a language model makes of given tokens, without its logits."""

import math
import warnings
from typing import Any, Literal, NamedTuple

import torch

from opforge import ops
from opforge.errors import Error
from opforge.models.loss.logits import Logits, made_real

ARGUMENT = "opforge_scoring"
"""Takes a Request through whatever wraps the model, such as DDP, FSDP or PEFT, to its forward."""
IGNORED = -100


class LogProbs(NamedTuple):
    """One float32 value for each scored position, which is zero where the label is -100."""

    log_probs: torch.Tensor
    entropy: torch.Tensor | None
    correct: torch.Tensor | None
    """Whether the label is the likeliest token."""
    aux_loss: torch.Tensor | None
    """The routers' balancing loss, if the model returned one."""


class Request:
    """Not a dataclass, because FSDP and DDP would copy one field by field."""

    def __init__(
        self, labels: torch.Tensor, shifted: bool, temperature: float, **options: Any
    ) -> None:
        self._positions = slice(-labels.shape[1], None if shifted else -1)
        self._target = labels if shifted else labels[:, 1:]
        # This waits for the device, so it is done before the model has queued its work.
        self._counted = (self._target != IGNORED).flatten().nonzero()[:, 0]
        self._temperature, self._options = temperature, options

    def answer(self, output: Any) -> dict[str, Any]:
        """A dict, where those wrappers find the tensors whose gradients they must wait for."""
        logits = output["logits"][:, self._positions, :]
        if self._temperature != 1:
            logits = logits.float() / self._temperature
        if logits.shape[:2] != self._target.shape:
            raise Error(
                "log_probs: the labels do not match the model's input",
                needs=f"{tuple(logits.shape[:2])} positions to score",
                found=str(tuple(self._target.shape)),
            )
        counted = self._counted.to(logits.device)
        target = self._target.to(logits.device).flatten()[counted]
        if isinstance(logits, Logits) and not logits.product.computed:
            logits.product.fused = True
            rows, head = _rows(logits.hidden, counted), logits.product.head
            terms = {"bias": head.bias, "scale": logits.scale, "soft_cap": logits.soft_cap}
            results = ops.linear_log_probs(rows, head.weight, target, **terms, **self._options)
        else:
            results = _from_logits(_rows(made_real(logits), counted), target, **self._options)
        placed = [self._in_place(each, counted) for each in results]
        return LogProbs(*placed[:3], output.get("aux_loss"))._asdict()  # type: ignore[call-arg]

    def _in_place(self, values: torch.Tensor | None, counted: torch.Tensor) -> Any:
        if values is None or not values.ndim:
            return values
        everywhere = values.new_zeros(self._target.numel()).index_copy(0, counted, values)
        return everywhere.view(self._target.shape)


def _rows(values: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    return values.flatten(0, 1).index_select(0, counted)


def _from_logits(
    logits: torch.Tensor,
    target: torch.Tensor,
    reduction: str,
    with_entropy: bool,
    with_accuracy: bool,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    logs, entropy = logits.float().log_softmax(1), None
    if with_entropy:
        entropy = -(logs.exp() * logs.clamp(min=torch.finfo(logs.dtype).min)).sum(1)
        entropy = entropy if reduction == "none" else entropy.detach()
    picked = -torch.nn.functional.nll_loss(logs, target.long(), reduction=reduction)
    return picked, entropy, logits.argmax(1) == target if with_accuracy else None


def log_probs(
    model: Any,
    /,
    *,
    labels: torch.Tensor | None = None,
    shift_labels: torch.Tensor | None = None,
    temperature: float = 1.0,
    reduction: Literal["none", "sum", "mean"] = "none",
    with_entropy: bool = False,
    with_accuracy: bool = False,
    **inputs: Any,
) -> LogProbs:
    """Run an accelerated causal language model on `inputs`, and score the labels.

    labels is [batch, length], as for the model's loss, and the results are [batch, length - 1]: the
    first token has no prediction. shift_labels, which wins, is scored as it is. Positions labelled
    -100 cost nothing. A reduction applies to the log-probabilities, and leaves the entropy without
    a gradient.
    """
    given = labels if shift_labels is None else shift_labels
    if not isinstance(given, torch.Tensor) or given.ndim != 2:
        found = str(tuple(given.shape)) if isinstance(given, torch.Tensor) else type(given).__name__
        raise Error("log_probs has nothing to score", needs="labels [batch, length]", found=found)
    if not 0 < temperature < math.inf:
        raise Error("log_probs needs a positive temperature", found=str(temperature))
    options = {"reduction": reduction, "with_entropy": with_entropy, "with_accuracy": with_accuracy}
    request = Request(given, shift_labels is not None, float(temperature), **options)
    output = model(**{"use_cache": False, **inputs, "return_dict": True, ARGUMENT: request})
    if "log_probs" not in output:
        warnings.warn(
            "opforge: log_probs had to make the full logits. Call opforge.accelerate(model) first, "
            "and see in its report why the model's loss was left",
            stacklevel=2,
        )
        output = request.answer(output)
    return LogProbs(**output)
