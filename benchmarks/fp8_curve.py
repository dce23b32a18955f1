"""Trains one small Llama twice from one seed, in bfloat16 and in FP8, and plots the losses.

    apt-get download python3.11-doc && dpkg -x python3.11-doc_*.deb text
    python benchmarks/fp8_curve.py text

The text is every *.txt file under the folder. No token is trained on twice, and the final figures
are the losses on sequences that neither run has seen.
"""

import argparse
import copy
import json
import math
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import opforge

VOCABULARY = 4096
HELD_OUT_BATCHES = 16
SETTINGS = {
    "steps": 350,
    "batch": 16,
    "length": 512,
    "width": 768,
    "layers": 8,
    "seed": 0,
    "rate": 6e-4,
}
RUNS: dict[str, dict[str, Any]] = {"bfloat16": {}, "FP8": {"matmul": "fp8"}}


def batches_from(folder: Path, count: int, batch: int, length: int) -> torch.Tensor:
    """[count, batch, length] tokens, in sequences that do not overlap."""
    texts = [path.read_text(encoding="utf-8") for path in sorted(folder.rglob("*.txt"))]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCABULARY, show_progress=False)
    tokens = torch.tensor([token for each in tokenizer.encode_batch(texts) for token in each.ids])
    if len(tokens) < (needed := count * batch * length):
        raise SystemExit(
            f"{folder} has {len(tokens)} tokens in *.txt files, and this run needs {needed}"
        )
    sequences = tokens[: len(tokens) // length * length].view(-1, length)
    return sequences[torch.randperm(len(sequences))[: count * batch]].view(count, batch, length)


def loss_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16):
        loss: torch.Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return loss


def train(model: Any, batches: torch.Tensor, rate: float) -> list[float]:
    optimizer = torch.optim.AdamW(
        model.parameters(), rate, (0.9, 0.95), weight_decay=0.1, fused=True
    )
    steps = len(batches)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, math.ceil(steps / 10), steps)
    losses = []
    for tokens in batches:
        loss = loss_of(model, tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [round(loss, 4) for loss in torch.stack(losses).tolist()]


def run(model: Any, options: dict[str, Any], batches: torch.Tensor, rate: float) -> dict[str, Any]:
    report = opforge.accelerate(model.train(), **options)
    with opforge.trace() as calls:
        losses = train(model, batches[HELD_OUT_BATCHES:], rate)
    report.undo()  # Both are judged in the same arithmetic.
    with torch.no_grad():
        held_out = [loss_of(model.eval(), tokens) for tokens in batches[:HELD_OUT_BATCHES]]
    products = [call.impl for call in calls if call.op == "scaled_matmul"]
    return {
        "held_out": round(torch.stack(held_out).mean().item(), 4),
        "fp8_products": {impl: products.count(impl) for impl in set(products)},
        "losses": losses,
    }


def draw(record: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    curves, gap = figure.subplots(1, 2)
    for (name, result), colour in zip(record["runs"].items(), ("#8b949e", "#1f6feb"), strict=True):
        curves.plot(
            result["losses"], colour, lw=1, label=f"{name}: {result['held_out']:.3f} held out"
        )
    wide, narrow = (result["losses"] for result in record["runs"].values())
    gap.plot([100 * (b / a - 1) for a, b in zip(wide, narrow, strict=True)], "#1f6feb", lw=1)
    gap.axhspan(-1, 1, color="#8b949e", alpha=0.2, lw=0)
    curves.legend(frameon=False)
    for axes, title in ((curves, "Training loss"), (gap, "FP8 above bfloat16, %")):
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opforge"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path)
    for name, default in SETTINGS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs")
    args = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(args.seed)
    batches = batches_from(args.text, HELD_OUT_BATCHES + args.steps, args.batch, args.length)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=VOCABULARY,
        hidden_size=args.width,
        intermediate_size=4 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=args.width // 64,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    runs = {
        name: run(copy.deepcopy(model).to(device), options, batches.to(device), args.rate)
        for name, options in RUNS.items()
    }
    for name, result in runs.items():
        print(f"{name}: {result['held_out']} held out. FP8 products: {result['fp8_products']}")
    wide, narrow = (result["held_out"] for result in runs.values())
    print(f"FP8 is {narrow / wide - 1:+.2%} from bfloat16")

    record = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
        "torch": torch.__version__,
        "parameters": model.num_parameters(),
        "settings": {k: v for k, v in vars(args).items() if not isinstance(v, Path)},
        "runs": runs,
    }
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "fp8_curve.json").write_text(json.dumps(record) + "\n")
    draw(record, args.out / "fp8_curve.svg")


if __name__ == "__main__":
    main()
