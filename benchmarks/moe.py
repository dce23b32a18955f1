"""MoE, grouped_matmul and attention beside their peers: python benchmarks/moe.py [DEVICE]"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
from torch.nn.functional import scaled_dot_product_attention

from opforge import ops
from opforge.quality.cases import open_device
from opforge.quality.timing import Candidate, describe_machine, measure

DEVICE = open_device(sys.argv[1] if len(sys.argv) > 1 else None)
ON_CPU = DEVICE.type == "cpu"
DTYPE = torch.float32 if ON_CPU else torch.bfloat16
random = functools.partial(torch.randn, dtype=DTYPE, device=DEVICE)
count = functools.partial(torch.arange, device=DEVICE)
Runs = dict[str, Callable[[], object]]


def report(title: str, runs: Runs) -> None:
    timings = measure({name: Candidate(run) for name, run in runs.items()}, DEVICE, rounds=7)
    print(title)
    for name, timing in timings.items():
        ratio = timing.median_us / timings["opforge"].median_us
        print(
            f"  {name:18} {timing.median_us:9.1f} us ±{timing.spread:4.0%} {ratio:6.2f}x"
            f"   wall {timing.wall_us:9.1f} us"
        )


def copy_of(*moved: torch.Tensor) -> Callable[[], object]:
    """A copy that reads and writes as many bytes in all."""
    source = torch.randn(sum(each.nbytes for each in moved) // 8, device=DEVICE)
    return functools.partial(torch.empty_like(source).copy_, source)


def backward_of(out: torch.Tensor, *inputs: torch.Tensor) -> Callable[[], object]:
    upstream = torch.randn_like(out)
    return lambda: torch.autograd.grad(out, inputs, upstream, retain_graph=True)


def plain_routing(x: torch.Tensor, logits: torch.Tensor, k: int) -> tuple[torch.Tensor, ...]:
    weights, ids = logits.float().softmax(-1).topk(k)
    experts, order = ids.flatten().sort(stable=True)
    row_index = torch.empty_like(order).scatter(0, order, count(len(order)))
    offsets = torch.searchsorted(experts, count(logits.shape[1]), right=True)
    return weights / weights.sum(-1, keepdim=True), x[order // k], row_index, offsets


def routing(tokens: int) -> None:
    x, logits = random(tokens, 2048), random(tokens, 64)
    compiled = torch.compile(plain_routing, dynamic=False)

    def ours() -> tuple[torch.Tensor, ...]:
        weights, ids = ops.moe_topk(logits, 8)
        return weights, *ops.moe_permute(x, ids, 64)

    weights, rows, row_index, _ = ours()
    runs: Runs = {
        "opforge": ours,
        "eager": lambda: plain_routing(x, logits, 8),
        "torch.compile": lambda: compiled(x, logits, 8),
        "copy": copy_of(x, rows),
    }
    report(f"moe_topk and moe_permute, top 8 of 64, {tokens} x 2048", runs)
    runs = {
        "opforge": lambda: ops.moe_unpermute(rows, row_index, weights),
        "eager": lambda: (rows[row_index] * weights[..., None]).sum(1),
        "copy": copy_of(x, rows),
    }
    report("moe_unpermute", runs)


def plain_topk(
    logits: torch.Tensor,
    k: int,
    bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A softmax router, or with a bias DeepSeek-V3's."""
    if bias is None:
        weights, ids = logits.float().softmax(-1).topk(k)
    else:
        scores = logits.sigmoid()
        biased = (scores + bias).unflatten(1, (groups, -1))
        if groups > 1:
            best = biased.topk(2).values.sum(-1).topk(top_groups, sorted=False).indices
            excluded = torch.ones_like(biased[..., 0], dtype=torch.bool).scatter(1, best, False)
            biased = biased.masked_fill(excluded[..., None], -torch.inf)
        ids = biased.flatten(1).topk(k, sorted=False).indices
        weights = scores.gather(1, ids)
    return (weights / (weights.sum(-1, keepdim=True) + 1e-20)).to(logits.dtype), ids


def topk(title: str, logits: torch.Tensor, k: int, **rule: Any) -> None:
    torch.compiler.reset()
    ours = functools.partial(ops.moe_topk, scoring="sigmoid" if rule else "softmax")
    compiled = torch.compile(plain_topk, dynamic=False)
    functions: dict[str, Any] = {"opforge": ours, "eager": plain_topk, "torch.compile": compiled}
    runs: Runs = {name: functools.partial(f, logits, k, **rule) for name, f in functions.items()}
    report(f"moe_topk, {title}, top {k} of {logits.shape[1]}, {len(logits)} tokens", runs)
    leaf = logits.clone().requires_grad_()
    weights = {name: f(leaf, k, **rule)[0] for name, f in functions.items()}
    report("its backward", {name: backward_of(each, leaf) for name, each in weights.items()})


def routers(tokens: int) -> None:
    torch._functorch.config.donated_buffer = False  # Each backward pass is run many times.
    topk("softmax", random(tokens, 128), 8)
    wide = functools.partial(torch.randn, device=DEVICE)  # These models route in float32.
    topk("GLM-4.5", wide(tokens, 160), 8, bias=wide(160) / 10)
    for rows in (tokens, 1):
        topk("DeepSeek-V3", wide(rows, 256), 8, bias=wide(256) / 10, groups=8, top_groups=4)
    topk("half masked", random(tokens, 256).masked_fill(count(256) >= 128, -torch.inf), 8)
    topk("softmax", random(64, 4096), 64)


def grouped_matmul(rows: int, groups: int, depth: int, width: int) -> None:
    x, weight = random(rows, depth), random(groups, depth, width)
    shares = torch.rand(groups).cumsum(0)
    offsets = (shares / shares[-1] * rows).round().to(DEVICE, torch.int32)
    functions = {"opforge": ops.grouped_matmul, "torch._grouped_mm": torch._grouped_mm}
    runs: Runs = {name: functools.partial(f, x, weight, offsets) for name, f in functions.items()}
    report(f"grouped_matmul, {groups} uneven groups, {rows} x {depth} x {width}", runs)
    if rows > groups:
        leaves = x.requires_grad_(), weight.requires_grad_()
        report("its backward", {name: backward_of(run(), *leaves) for name, run in runs.items()})


def attention(batch: int, length: int) -> None:
    q, k, v = (random(batch, heads, length, 128, requires_grad=True) for heads in (32, 8, 8))
    runs = {
        "opforge": lambda: ops.attention(q, k, v, causal=True),
        "builtin": lambda: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
    }
    report(f"attention, causal, {batch} x (32+8) x {length} x 128", dict(runs))
    report("its backward", {name: backward_of(run(), q, k, v) for name, run in runs.items()})


def paged_attention(batch: int, length: int) -> None:
    blocks = batch * length // 16
    q, k, v = random(batch, 32, 128), random(blocks, 16, 8, 128), random(blocks, 16, 8, 128)
    table = torch.randperm(blocks).view(batch, -1).to(DEVICE, torch.int32)
    lengths = table.new_full((batch,), length)
    dense = [each[table].flatten(1, 2).transpose(1, 2).contiguous() for each in (k, v)]
    runs: Runs = {
        "opforge": lambda: ops.paged_attention(q, k, v, table, lengths),
        "builtin, unpaged": lambda: scaled_dot_product_attention(
            q[:, :, None], *dense, enable_gqa=True
        ),
        "copy": copy_of(k, v),
    }
    report(f"paged_attention, (32+8) x 128, blocks of 16, {batch} x {length} tokens", runs)


def main() -> None:
    torch.manual_seed(0)
    print(f"{describe_machine(DEVICE)}, {DTYPE}; ratios are times over opforge's")
    if ON_CPU:
        routers(4096)
        routing(256)  # From 32 MB on, the time goes to faulting in a new output.
        grouped_matmul(1024, 16, 512, 384)
        attention(1, 256)
        paged_attention(4, 1024)
        paged_attention(1, 4096)
    else:
        routers(8192)
        routing(8192)
        grouped_matmul(65536, 64, 2048, 1536)
        grouped_matmul(8, 64, 2048, 1536)
        attention(4, 2048)
        paged_attention(32, 4096)
        paged_attention(1, 131072)
        paged_attention(1, 4096)


if __name__ == "__main__":
    main()
