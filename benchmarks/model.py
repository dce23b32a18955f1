"""A training step at Llama-3.2-1B's shape, beside stock and Liger: python benchmarks/model.py

It updates its part of the plot in docs/.
"""

import argparse
import importlib
import importlib.util
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import plot
import torch
import transformers

import opforge
from opforge.quality.timing import describe_machine

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
ROUNDS = 7
OPTIONS = {"Liger, tuned": {"chunk_mem_const": 16}}
"""Larger chunks in its loss, which Liger's own default makes small to save memory."""


def llama(module: Any, device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        return module.LlamaForCausalLM._from_config(
            transformers.LlamaConfig(**LLAMA_1B), dtype=torch.bfloat16
        )


class Variants:
    """Liger rebinds names in the modelling module, so they are swapped for each turn."""

    def __init__(self, device: torch.device) -> None:
        self._module = importlib.import_module("transformers.models.llama.modeling_llama")
        self.models = {"stock": llama(self._module, device)}
        self._globals = {"stock": self._snapshot()}
        if importlib.util.find_spec("liger_kernel"):
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama()
            for name in ("Liger", *OPTIONS):
                self.models[name], self._globals[name] = (
                    llama(self._module, device),
                    self._snapshot(),
                )
        self.enter("stock")
        self.models["opforge"] = llama(self._module, device)
        opforge.accelerate(self.models["opforge"])

    def _snapshot(self) -> tuple[dict[str, Any], Any]:
        return dict(vars(self._module)), self._module.LlamaForCausalLM.forward

    def enter(self, name: str) -> Any:
        names, forward = self._globals.get(name, self._globals["stock"])
        vars(self._module).update(names)
        self._module.LlamaForCausalLM.forward = forward
        return self.models[name]


def median_ms(names: list[str], run: Callable[[str], object]) -> dict[str, float]:
    """In interleaved rounds, after one to warm up. `run` must wait for the device."""
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(ROUNDS + 1):
        for name in names:
            start = time.perf_counter()
            run(name)
            samples[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def measure(device: torch.device) -> plot.Panels:
    variants, memory = Variants(device), torch.accelerator
    batch = torch.randint(LLAMA_1B["vocab_size"], (4, 2048), device=device)
    peaks, losses = {}, {}

    def train(name: str) -> None:
        model = variants.enter(name).train()
        others = memory.memory_allocated() - sum(each.nbytes for each in model.parameters())
        memory.reset_peak_memory_stats()
        loss = model(input_ids=batch, labels=batch, use_cache=False, **OPTIONS.get(name, {})).loss
        loss.backward()
        losses[name], peaks[name] = loss.item(), (memory.max_memory_allocated() - others) / 2**30
        model.zero_grad()

    step_ms = median_ms(list(variants.models), train)
    print("loss:", ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items()))
    return {"Training step, 4 x 2048 tokens (ms)": step_ms, "Its peak memory (GiB)": peaks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=plot.DOCS)
    folder = parser.parse_args().folder
    if (device := torch.accelerator.current_accelerator(check_available=True)) is None:
        raise SystemExit("this benchmark needs a GPU")
    print(json.dumps(panels := measure(device), indent=2))
    model = "Llama-3.2-1B's shape, bfloat16"
    plot.publish(folder, "training", describe_machine(device), model, panels)


if __name__ == "__main__":
    main()
