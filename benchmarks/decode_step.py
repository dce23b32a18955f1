"""Times a whole decoding step, made of the five operators, in one CUDA graph.

    python benchmarks/decode_step.py

The weights are random, and have the sizes of real models. There is no host code between steps.
"""

import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opforge import ops


@dataclass(frozen=True)
class Model:
    name: str
    layers: int
    width: int
    inner: int
    head_size: int
    heads: int = 32
    groups: int = 8
    classes: int = 128256


LLAMA_1B = Model("Llama-3.2-1B", 16, 2048, 8192, 64)
LLAMA_8B = Model("Llama-3-8B", 32, 4096, 14336, 128)


@dataclass(frozen=True)
class Work:
    model: Model
    rows: int = 1
    length: int = 96
    capacity: int = 256
    int8: bool = False
    top_k: int = 0
    top_p: float = 1.0

    def __str__(self) -> str:
        text = f"{self.model.name}, batch {self.rows}, {self.length} of {self.capacity} places"
        text += ", int8" * self.int8 + f", top-k {self.top_k}" * (self.top_k > 0)
        return text + f", top-p {self.top_p}" * (self.top_p < 1)


WORK = [
    Work(LLAMA_1B),
    Work(LLAMA_1B, top_k=50, top_p=0.9),
    Work(LLAMA_1B, top_p=0.9),
    Work(LLAMA_1B, rows=8),
    Work(LLAMA_1B, capacity=8448),
    Work(LLAMA_1B, length=8256, capacity=8448),
    Work(LLAMA_1B, int8=True),
    Work(LLAMA_8B),
    Work(LLAMA_8B, rows=8),
    Work(LLAMA_8B, int8=True),
]


def random(*shape: int, std: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=std)


def product(width: int, heights: list[int], int8: bool, norm: bool) -> tuple[list[Any], Any]:
    """The weights and the keyword arguments of one product."""
    options = {"norm_weight": 1 + random(width, std=0.1)} if norm else {}
    if not int8:
        return [random(height, width, std=width**-0.5) for height in heights], options
    codes = [torch.empty(height, width, device="cuda", dtype=torch.int8) for height in heights]
    scales = torch.full((sum(heights),), width**-0.5 / 73, device="cuda")
    return [each.random_(-127, 128) for each in codes], options | {"scales": scales}


@functools.cache
def weights_of(model: Model, int8: bool) -> tuple[list[dict[str, Any]], Any]:
    queries, keys = model.heads * model.head_size, model.groups * model.head_size
    layers = [
        {
            "qkv": product(model.width, [queries, keys, keys], int8, norm=True),
            "output": product(queries, [model.width], int8, norm=False),
            "gate": product(model.width, [model.inner] * 2, int8, norm=True),
            "down": product(model.inner, [model.width], int8, norm=False),
        }
        for _ in range(model.layers)
    ]
    return layers, product(model.width, [model.classes], int8, norm=True)


def call(role: str, name: str, *arguments: Any, **options: Any) -> Any:
    return getattr(ops, name)(*arguments, **options)


def make_step(work: Work) -> Callable[..., torch.Tensor]:
    model, rows = work.model, work.rows
    layers, head = weights_of(model, work.int8)
    caches = random(model.layers, 2, rows, model.groups, work.capacity, model.head_size)
    angles = random(work.capacity, model.head_size)
    cos, sin, embedding = angles.cos(), angles.sin(), random(model.classes, model.width)
    tokens, starts = torch.zeros(2, rows, dtype=torch.int64, device="cuda")
    positions = starts + work.length - 1
    slot = positions[:1]
    uniform = torch.rand(rows, device="cuda") if work.top_k or work.top_p < 1 else None

    def step(call: Callable[..., Any] = call) -> torch.Tensor:
        def multiply(role: str, x: torch.Tensor, given: Any, **options: Any) -> Any:
            name = "decode_gated_linear" if role == "gate" else "decode_linear"
            return call(role, name, x, *given[0], **given[1], **options)

        x = embedding.index_select(0, tokens)
        for layer, (k, v) in zip(layers, caches, strict=True):
            qkv = multiply("qkv", x, layer["qkv"])
            q = call("rope", "rope_cache", qkv, k, v, slot, positions, cos, sin)
            mixed = call("attend", "decode_attention", q, k, v, starts, slot, model.head_size**-0.5)
            x = multiply("output", mixed.flatten(1), layer["output"], residual=x)
            x = multiply("down", multiply("gate", x, layer["gate"]), layer["down"], residual=x)
        logits = multiply("head", x, head, out_dtype=torch.float32)
        call("sample", "sample", logits, uniform, top_k=work.top_k, top_p=work.top_p)
        return logits

    return step


def capture(step: Callable[[], torch.Tensor]) -> torch.cuda.CUDAGraph:
    """The graph, which must give the very logits that the step gives with no overlap."""
    expected, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()
    graph.replay()
    assert torch.equal(logits, expected)
    return graph


def median_ms(graph: torch.cuda.CUDAGraph, replays: int = 40) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def breakdown_us(graph: torch.cuda.CUDAGraph) -> dict[str, float]:
    """Kernels overlap, so each is charged the time from the end of the one before to its own."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    kernels = [each for each in profile.events() if each.device_type.name == "CUDA"]
    kernels.sort(key=lambda each: each.time_range.end)
    products = ["qkv", "output", "gate", "down"] * (sum("multiply" in k.name for k in kernels) // 4)
    roles, times = iter([*products, "head"]), defaultdict(list)
    for before, kernel in itertools.pairwise(kernels):
        name = kernel.name.removeprefix("void ").split("<")[0].split("(")[0]
        role = next(roles) if "multiply" in name else name
        times[role].append(kernel.time_range.end - before.time_range.end)
    return {role: statistics.median(each) for role, each in times.items()}


def main() -> None:
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    steps = [make_step(work) for work in WORK]
    graphs = [capture(step) for step in steps]
    times = [median_ms(graph) for graph in graphs]  # Before the profiler has been attached.
    for work, graph, ms in zip(WORK, graphs, times, strict=True):
        parts = ", ".join(f"{role} {us:.1f}" for role, us in breakdown_us(graph).items())
        print(f"{work}: {ms:.3f} ms\n    {parts} us")


if __name__ == "__main__":
    main()
