"""The rows and candidates of train.py: what is trained, and how each library is set up for it."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import opforge

BATCH = (4, 2048)

LIGER_CHUNKS = 32
"""Liger's chunk_mem_const. At 1B on an H100, 16 makes the step 1% slower, and its default 7%."""


@dataclass(frozen=True)
class Row:
    title: str
    family: str
    config: dict[str, Any]
    candidates: tuple[str, ...]
    lora: bool = False


@dataclass(frozen=True)
class Candidate:
    title: str
    set_up: Callable[[Any], object]
    package: str = "torch"
    fp8: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)
    """For the model's forward."""

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def _liger(model: Any) -> None:
    from liger_kernel import transformers as liger

    getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)


def _compiled(model: Any) -> None:
    """As torchtitan compiles a model: each layer, and the loss."""
    for module in (*model.model.layers, model.model.norm):
        module.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)


def _torchao(model: Any) -> None:
    """Its fastest recipe, one scale a tensor, and its filter of products too small to gain."""
    from torchao import float8

    worthwhile = float8._auto_filter_for_recipe("tensorwise", filter_fqns=["lm_head"])
    float8.convert_to_float8_training(model, module_filter_fn=worthwhile)
    _compiled(model)


CANDIDATES = {
    "stock": Candidate("stock", lambda model: None),
    "compiled": Candidate("stock, compiled", _compiled),
    "liger": Candidate(
        "Liger, tuned", _liger, "liger_kernel", arguments={"chunk_mem_const": LIGER_CHUNKS}
    ),
    "opforge": Candidate("opforge", opforge.accelerate),
    "torchao": Candidate("torchao, FP8", _torchao, "torchao", fp8=True),
    "opforge-fp8": Candidate(
        "opforge, FP8", lambda model: opforge.accelerate(model, matmul="fp8"), fp8=True
    ),
}

_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_1B = _LLAMA | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
_8B = _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8}
_MOE = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_16_BITS = ("compiled", "liger", "opforge")
_8_BITS = ("torchao", "opforge-fp8")

ROWS = {
    "1b": Row("Llama-3.2-1B", "llama", _1B, ("stock", *_16_BITS, *_8_BITS)),
    "8b": Row("Llama-3-8B, 8 layers", "llama", _8B, (*_16_BITS, *_8_BITS)),
    "lora": Row("Llama-3.2-1B, LoRA of rank 16", "llama", _1B, _16_BITS, lora=True),
    "moe": Row("Qwen3-30B-A3B, 4 layers", "qwen3_moe", _MOE, _16_BITS),
}


class Step:
    """Forward and backward of a new model. Liger patches transformers for the whole process."""

    def __init__(
        self,
        row: Row,
        candidate: Candidate,
        device: torch.device,
        batch: tuple[int, int] = BATCH,
        **changes: Any,
    ) -> None:
        config = transformers.AutoConfig.for_model(row.family, **row.config | changes)
        torch.manual_seed(0)
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            self.tokens = torch.randint(config.vocab_size, batch)
            self.model = _with_adapters(model) if row.lora else model
        self.model.train()
        self.report = candidate.set_up(model)
        self.arguments = dict(candidate.arguments)
        self._autocast = torch.autocast(device.type, torch.bfloat16, enabled=row.lora)

    def __call__(self) -> torch.Tensor:
        self.model.zero_grad()
        return self.accumulate()

    def accumulate(self) -> torch.Tensor:
        """Gives the loss, and does not wait for the device."""
        with self._autocast:
            loss: torch.Tensor = self.model(
                input_ids=self.tokens, labels=self.tokens, use_cache=False, **self.arguments
            ).loss
        loss.backward()
        return loss.detach()


def _with_adapters(model: Any) -> Any:
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    return peft.get_peft_model(model, config)
