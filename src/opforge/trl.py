"""TRL's supervised trainer, with opforge's loss."""

from types import SimpleNamespace
from typing import Any

import torch
import trl

from opforge.errors import Error
from opforge.models import log_probs
from opforge.models.loss.head import head_name
from opforge.models.loss.scoring import IGNORED
from opforge.models.parts import part_of

__all__ = ["SFTTrainer"]


class SFTTrainer(trl.SFTTrainer):  # type: ignore[misc]
    """Takes the same arguments, and a model that opforge.accelerate has been called on.

    TRL asks the model for log-probabilities with fused_lm_head=True. This answers those calls, and
    TRL's own code makes the loss and the metrics from them.
    """

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(trl.trainer, "add_fused_lm_head"):
            raise Error(f"TRL {trl.__version__} is too old", fix="install TRL 1.20 or later")
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        self._language_model = next(filter(head_name, modules), None)
        self._part = part_of(getattr(self._language_model, "forward", None))
        if self._part is None:
            raise Error(
                "opforge.trl.SFTTrainer needs a model whose loss is accelerated",
                fix="load the model and call opforge.accelerate(model) before making a trainer; "
                "its report says why a loss is left",
            )
        super().__init__(model, *args, **kwargs)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def scoring(fused_lm_head: bool = False, **given: Any) -> Any:
            if not fused_lm_head:
                return model(**given)
            # Of the plain loss TRL takes only the sum, which needs one matrix product fewer.
            given["reduction"] = "sum" if self.args.loss_type == "nll" else "none"
            scores = log_probs(model, with_entropy=True, with_accuracy=True, **given)
            targets = given["shift_labels"] if "shift_labels" in given else given["labels"][:, 1:]
            return SimpleNamespace(
                **scores._asdict(), is_top1=scores.correct, label_mask=targets != IGNORED
            )

        return super().compute_loss(
            scoring if self._can_score() else model, inputs, *args, **kwargs
        )

    def _can_score(self) -> bool:
        """Otherwise TRL's own head runs: for one with hooks, virtual tokens or split sequences."""
        adapters = getattr(self.model, "active_peft_config", None)
        return (
            self._part is not None
            and self._part.current(self._language_model).proof is not None
            and not getattr(adapters, "is_prompt_learning", False)
            and not getattr(self.accelerator.parallelism_config, "sp_enabled", False)
        )
