"""Stream an answer from an accelerated model, show what really ran, and race the stock model."""

import copy
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import opforge

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
NEW_TOKENS = 48
ROUNDS = 3
"""A multiple of the number of rivals, so that each has every place in the order equally often."""
OPERATORS = {"rms_norm", "rope", "swiglu", "decode_linear", "decode_attention"}
"""Every layer should call these: the first three in a forward pass, and the rest in generate."""


def load() -> tuple[Any, Any, torch.Tensor]:
    """The model, its tokenizer if it has one, and a prompt."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    except OSError as error:
        print(f"Cannot load {NAME}: {str(error).splitlines()[0]}")
        print("Using a small random model instead, so the tokens are not text.")
        config = transformers.LlamaConfig(
            vocab_size=1000,
            hidden_size=128,
            intermediate_size=384,
            num_hidden_layers=4,
            num_attention_heads=4,
        )
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config).eval(), None, torch.arange(3, 19)[None]
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    print(f"{NAME}, float32")
    return model, tokenizer, prompt["input_ids"]


def twin(model: Any) -> Any:
    """A copy that shares the weights, so that every rival reads the same memory."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def generate(model: Any, prompt: torch.Tensor, **options: Any) -> list[int]:
    options |= {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return output[0, prompt.shape[1] :].tolist()


def why_not_on_kernels(calls: list[Any]) -> list[str]:
    slow = {(call.op, call.impl) for call in calls if not call.impl.startswith("vendor.")}
    absent = OPERATORS - {call.op for call in calls}
    return [
        *(
            f"{op} ran {impl}; `opforge list` shows what is unavailable"
            for op, impl in sorted(slow)
        ),
        *(f"{op} was never called; the report above says why" for op in sorted(absent)),
    ]


def race(rivals: dict[str, Callable[[], list[int]]]) -> dict[str, list[float]]:
    """Tokens a second, in each round. The order rotates, so that drift falls on all alike."""
    names = list(rivals)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for number in range(ROUNDS):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            tokens = rivals[name]()
            rates[name].append(len(tokens) / (time.perf_counter() - start))
    return rates


def main() -> int:
    stock, tokenizer, prompt = load()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stock, prompt = stock.to(device), prompt.to(device)

    fast = twin(stock)
    report = opforge.accelerate(fast)
    with opforge.trace() as calls, torch.no_grad():  # The first run builds the kernels.
        tokens = generate(fast, prompt)
        fast(prompt)
    print(f"\nopforge.accelerate(model)\n{report}\n")
    if tokenizer:
        print(f"> {QUESTION}")
        streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        generate(fast, prompt, streamer=streamer)
    else:
        print(tokens)
    print("\nWhat ran, in that call and in one forward pass:")
    for (op, impl), count in Counter((call.op, call.impl) for call in calls).items():
        print(f"  {op:20} {impl:16} {count:5} calls")
    if problems := why_not_on_kernels(calls):
        heading = "\nerror: the model is not on opforge's tuned kernels, so it was not timed"
        print(heading, *problems, sep="\n  ", file=sys.stderr)
        return 1

    rivals = {
        "stock": partial(generate, stock, prompt),
        # On a GPU, transformers compiles the model for this cache.
        "stock, static cache": partial(
            generate, twin(stock), prompt, cache_implementation="static"
        ),
        "opforge": partial(generate, fast, prompt),
    }
    warm_up = {name: rival() for name, rival in rivals.items()}
    same = warm_up["opforge"] == warm_up["stock"]
    print(f"\nThe tokens {'match' if same else 'DIFFER from'} the stock model's.")
    print(f"\nOn {device}, tokens a second: the median and range of {ROUNDS} interleaved rounds")
    rates = race(rivals)
    for name, each in rates.items():
        median = statistics.median(each)
        speedup = median / statistics.median(rates["stock"])
        print(f"  {name:20} {median:6.1f}  ({min(each):.1f} to {max(each):.1f})  {speedup:.2f}x")
    return int(not same)


if __name__ == "__main__":
    raise SystemExit(main())
