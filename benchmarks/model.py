"""Whole models, stock beside Liger and opforge: python benchmarks/model.py

With a GPU it trains and decodes at Llama-3.2-1B's shape; without one it decodes with SmolLM2-135M.
It updates this machine's part of docs/model.json, and draws all of that file as docs/model.svg.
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

import torch
import transformers

import opforge
from opforge.quality.timing import describe_machine

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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

Panels = dict[str, dict[str, float]]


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
            self.models["Liger"] = llama(self._module, device)
            self._globals["Liger"] = self._snapshot()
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


def decode(model: Any, prompt: torch.Tensor, count: int) -> Any:
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    mask = torch.ones_like(prompt)
    return model.eval().generate(prompt, attention_mask=mask, pad_token_id=0, **options).tolist()


def on_gpu(device: torch.device) -> Panels:
    variants, memory = Variants(device), torch.accelerator
    names = list(variants.models)
    batch = torch.randint(LLAMA_1B["vocab_size"], (4, 2048), device=device)
    peaks, losses, count = {}, {}, 64

    def train(name: str) -> None:
        model = variants.enter(name).train()
        others = memory.memory_allocated() - sum(each.nbytes for each in model.parameters())
        memory.reset_peak_memory_stats()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        losses[name], peaks[name] = loss.item(), (memory.max_memory_allocated() - others) / 2**30
        model.zero_grad()

    step_ms = median_ms(names, train)
    print("loss:", ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items()))
    decode_ms = median_ms(names, lambda name: decode(variants.enter(name), batch[:1, :32], count))
    return {
        "Training step, 4 x 2048 tokens (ms)": step_ms,
        "Its peak memory (GiB)": peaks,
        "Greedy decoding (ms a token)": {name: ms / count for name, ms in decode_ms.items()},
    }


def on_cpu() -> Panels:
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(SMALL_MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    prompt = tokenizer("The sky is blue because", return_tensors="pt").input_ids
    tokens, count = {}, 32

    def run(name: str) -> None:
        report = opforge.accelerate(model) if name == "opforge" else None
        tokens[name] = decode(model, prompt, count)
        if report:
            report.undo()

    decode_ms = median_ms(["stock", "opforge"], run)
    if tokens["opforge"] != tokens["stock"]:
        raise SystemExit(f"the tokens differ: {tokens}")
    print("the tokens match")
    return {"Greedy decoding (ms a token)": {name: ms / count for name, ms in decode_ms.items()}}


def draw(results: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels = [(part, *panel) for part in results.values() for panel in part["panels"].items()]
    lines = (len(panels) + 1) // 2
    figure = Figure(figsize=(9, 1.7 * lines), layout="constrained")
    for number, (part, title, values) in enumerate(panels, start=1):
        axes = figure.add_subplot(lines, 2, number)
        colours = ["#1f6feb" if name == "opforge" else "#8b949e" for name in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xlabel(f"{part['model']}\n{part['machine']}", loc="left", fontsize=8, color="gray")
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opforge"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "docs")
    options = parser.parse_args()
    gpu = None if options.cpu else torch.accelerator.current_accelerator(check_available=True)
    part = {
        "machine": describe_machine(gpu or torch.device("cpu")),
        "model": "Llama-3.2-1B's shape, bfloat16" if gpu else "SmolLM2-135M, float32",
        "panels": {
            title: {name: round(value, 2) for name, value in values.items()}
            for title, values in (on_gpu(gpu) if gpu else on_cpu()).items()
        },
    }
    print(json.dumps(part, indent=2))
    record = options.folder / "model.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    results["gpu" if gpu else "cpu"] = part
    options.folder.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(results, indent=2) + "\n")
    draw(dict(sorted(results.items(), reverse=True)), options.folder / "model.svg")


if __name__ == "__main__":
    main()
