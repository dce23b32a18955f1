"""Generate text with a stock model and an accelerated one, and show what really ran."""

import statistics
import time
from collections import Counter
from typing import Any

import torch
import transformers

import opforge

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
NEW_TOKENS = 32
ROUNDS = 3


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
    print(f"{NAME}, float32: {QUESTION}")
    return model, tokenizer, prompt["input_ids"]


def generate(model: Any, prompt: torch.Tensor) -> tuple[list[int], float]:
    """The new tokens, and the milliseconds that each took."""
    start = time.perf_counter()
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS, do_sample=False
    )
    tokens = output[0, prompt.shape[1] :].tolist()
    return tokens, (time.perf_counter() - start) / len(tokens) * 1e3


def main() -> int:
    model, tokenizer, prompt = load()
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model, prompt = model.to(device), prompt.to(device)

    report = opforge.accelerate(model)
    print(f"\nopforge.accelerate(model)\n{report}\n")
    with opforge.trace() as calls:  # The first run builds the kernels.
        ours, _ = generate(model, prompt)
    print(tokenizer.decode(ours, skip_special_tokens=True) if tokenizer else ours)
    print("\nWhat ran:")
    for (op, impl), count in Counter((call.op, call.impl) for call in calls).items():
        print(f"  {op:14} {impl:16} {count:5} calls")

    stock_ms, our_ms = [], []
    for _ in range(ROUNDS):
        our_ms.append(generate(model, prompt)[1])
        report.undo()
        stock, elapsed_ms = generate(model, prompt)
        stock_ms.append(elapsed_ms)
        report = opforge.accelerate(model)
    before, after = statistics.median(stock_ms), statistics.median(our_ms)
    print(f"\nThe tokens {'match' if ours == stock else 'DIFFER from'} the stock model's.")
    print(
        f"On {device}, ms a token: stock {before:.1f}, opforge {after:.1f} ({before / after:.2f}x)"
    )
    return int(ours != stock)


if __name__ == "__main__":
    raise SystemExit(main())
