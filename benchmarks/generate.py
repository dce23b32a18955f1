"""generate() beside its peers, in milliseconds a token: python benchmarks/generate.py

With a GPU it uses random bfloat16 weights in the shapes of Llama-3.2-1B and Llama-3-8B. Without
one it uses SmolLM2-135M. A call has 32 tokens in and 128 out, and the prompt's time is counted,
unless a row says otherwise.
"""

import argparse
import copy
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import llama_cpp
import plot
import tokenizers
import torch
import transformers

import opforge
from opforge.quality.timing import describe_machine

NEW_TOKENS = 128
_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9}


@dataclass(frozen=True)
class Row:
    model: str
    dtype: torch.dtype = torch.bfloat16
    batch: int = 1
    prompt_tokens: int = 32
    counts_prompt: bool = True
    options: dict[str, Any] = field(default_factory=dict)
    streams: bool = False
    weights: Any = None
    gguf: str | None = None
    """The format at which llama.cpp is its peer."""


GPU_ROWS = {
    "1b": Row("1B"),
    "1b-sampling": Row("1B", options=SAMPLING),
    "1b-streaming": Row("1B", streams=True),
    "1b-long": Row("1B", prompt_tokens=8192, counts_prompt=False),
    "1b-batch-8": Row("1B", batch=8),
    "1b-int8": Row("1B", weights="int8"),
    "8b": Row("8B"),
    "8b-int8": Row("8B", weights="int8"),
}
CPU_ROWS = {
    "float32": Row(llama_cpp.MODEL, torch.float32, gguf="F32"),
    "bfloat16": Row(llama_cpp.MODEL, gguf="BF16"),
    "int8": Row(llama_cpp.MODEL, torch.float32, weights="int8", gguf="Q8_0"),
}
FIRST_CALL = "first-call"
PEERS = ("stock", "static", "llama.cpp")
LABELS = {"static": "stock, static cache"}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROWS = GPU_ROWS if DEVICE.type == "cuda" else CPU_ROWS


@functools.lru_cache(maxsize=1)
def load(name: str, dtype: torch.dtype) -> Any:
    if name not in SHAPES:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    config = transformers.LlamaConfig(
        **_LLAMA, **SHAPES[name], max_position_embeddings=131072, tie_word_embeddings=name == "1B"
    )
    torch.manual_seed(0)
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def twin(model: Any) -> Any:
    """A copy that shares the weights, so that every rival reads the same memory."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


@functools.cache
def numbers_as_words(vocabulary: int) -> Any:
    words = tokenizers.models.WordLevel({str(n): n for n in range(vocabulary)}, unk_token="0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))


def seconds(model: Any, row: Row, new_tokens: int = NEW_TOKENS, **options: Any) -> float:
    vocabulary = model.config.vocab_size
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(3, vocabulary, (row.batch, row.prompt_tokens), generator=generator)
    prompt, mask = prompt.to(DEVICE), torch.ones_like(prompt).to(DEVICE)
    options = {"do_sample": False, "pad_token_id": 0} | row.options | options
    if row.streams:
        options["streamer"] = transformers.TextIteratorStreamer(numbers_as_words(vocabulary))
    start = time.perf_counter()
    output = model.generate(
        prompt, attention_mask=mask, max_new_tokens=new_tokens, min_new_tokens=new_tokens, **options
    ).cpu()
    elapsed = time.perf_counter() - start
    assert output.shape[1] == row.prompt_tokens + new_tokens
    return elapsed


def token_ms(model: Any, row: Row, **options: Any) -> float:
    whole = seconds(model, row, **options)
    if row.counts_prompt:
        return whole / NEW_TOKENS * 1e3
    return (whole - seconds(model, row, 1, **options)) / (NEW_TOKENS - 1) * 1e3


def require_fused(report: Any) -> None:
    if report.generation.path != "fused":
        raise SystemExit(f"opforge ran the stock loop: {report.generation.reason}")


def race(row: Row, peers: list[str], rounds: int) -> dict[str, list[float]]:
    """In interleaved rounds whose order rotates, after one that builds and compiles."""
    stock = load(row.model, row.dtype)
    report = opforge.accelerate(fast := twin(stock), weights=row.weights)
    rivals: dict[str, Callable[[], float]] = {"opforge": functools.partial(token_ms, fast, row)}
    if "stock" in peers and not row.weights:
        rivals["stock"] = functools.partial(token_ms, stock, row)
    if "static" in peers and not row.weights:  # On a GPU, transformers compiles for this cache.
        torch.compiler.reset()
        static = twin(stock)
        rivals["static"] = functools.partial(token_ms, static, row, cache_implementation="static")
    if "llama.cpp" in peers and row.gguf:
        settings = llama_cpp.prepare(), row.gguf, torch.get_num_threads()
        rivals["llama.cpp"] = functools.partial(llama_cpp.time_round, *settings)

    names = list(rivals)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(rivals[name]())
        require_fused(report)
    report.undo()
    return {name: each[1:] for name, each in times.items()}


def first_calls(rival: str) -> Iterator[tuple[str, float]]:
    """Seconds, in a process that has done nothing but make the model."""
    row = next(iter(ROWS.values()))
    model = load(row.model, row.dtype)
    options = {"cache_implementation": "static"} if rival == "static" else {}
    if rival == "opforge":
        start = time.perf_counter()
        report = opforge.accelerate(model)
        yield "accelerate", time.perf_counter() - start
    yield "first", seconds(model, row, **options)
    yield "repeated", seconds(model, row, **options)
    for length in (45, 300):
        longer = Row(row.model, prompt_tokens=length)
        new, repeated = (seconds(model, longer, **options) for _ in range(2))
        yield f"extra for a new length of {length}", new - repeated
    if rival == "opforge":
        require_fused(report)


def in_new_process(rival: str) -> dict[str, float]:
    command = [sys.executable, __file__, "--first-calls-of", rival]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return dict(json.loads(output.splitlines()[-1]))


def publish(folder: Path, results: dict[str, Any]) -> None:
    def medians(row: str, suffix: str = "") -> dict[str, float]:
        return {
            LABELS.get(rival, rival) + suffix: statistics.median(times)
            for rival, times in results[row].items()
        }

    if DEVICE.type == "cuda":
        model, bars = "Llama-3.2-1B's shape, bfloat16", medians("1b") | medians("1b-int8", ", int8")
    else:
        model, bars = "SmolLM2-135M, bfloat16", medians("bfloat16") | medians("int8", ", int8")
    panel = {"generate(), batch 1 (ms a token)": dict(sorted(bars.items(), key=lambda b: -b[1]))}
    plot.publish(folder, f"generation on {DEVICE.type}", describe_machine(DEVICE), model, panel)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every_row = [*ROWS, FIRST_CALL]
    parser.add_argument("--rows", nargs="+", choices=every_row, default=every_row)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write every round's result to this file")
    parser.add_argument("--plot", type=Path, help="update the README's plot in this folder")
    parser.add_argument("--first-calls-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if options.first_calls_of:
        print(json.dumps(list(first_calls(options.first_calls_of))))
        return

    machine = f"{describe_machine(DEVICE)}, transformers {transformers.__version__}"
    print(f"{machine}\nms a token: the median and range of {options.rounds} rounds")
    results: dict[str, Any] = {}
    for name in options.rows:
        if name == FIRST_CALL:
            race(next(iter(ROWS.values())), [], rounds=0)  # The kernels are to be built already.
            rivals = ["opforge", *(peer for peer in options.peers if peer != "llama.cpp")]
            results[name] = {rival: in_new_process(rival) for rival in rivals}
            for rival, parts in results[name].items():
                print(
                    f"{name:13} {rival:10}", ", ".join(f"{k} {v:.2f} s" for k, v in parts.items())
                )
        else:
            results[name] = race(ROWS[name], options.peers, options.rounds)
            ours = statistics.median(results[name]["opforge"])
            for rival, times in results[name].items():
                median, spread = statistics.median(times), f"{min(times):.3f} to {max(times):.3f}"
                print(f"{name:13} {rival:10} {median:7.3f} ({spread}) {median / ours:5.2f}x ours")
        if options.json:
            options.json.write_text(json.dumps({"machine": machine, "rows": results}, indent=1))
    if options.plot:
        publish(options.plot, results)


if __name__ == "__main__":
    main()
