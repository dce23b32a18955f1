"""Splits each sequence among enough programs to fill the device, then merges their softmaxes."""

import functools
import math

import torch
import triton
import triton.language as tl

from opforge import Tensor

from ...single_precision import too_precise
from ...triton_portable import MAX_STAGES, dot, steps
from ..scores import scale_of
from .pages import readable_tokens

STRIDED = True
MAX_HEAD_SIZE = 256
MAX_SPLITS = 128
MIN_SPLIT_TOKENS = 128
HEADS = 16
"""Query heads in one program: the fewest rows that the matrix units take."""

# Chosen on an H200, as the best over batches of 1, 32 and 40.
PROGRAMS_PER_PROCESSOR = 8
TILE_BYTES = 8192


@triton.jit(do_not_specialize=["block_table", "seq_lens", "blocks", "table_width"])
def _attend(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    block_table: tl.tensor,
    seq_lens: tl.tensor,
    out: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    blocks: int,
    table_width: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """With SPLIT, `out` is [B, H, splits, COLUMNS] followed by each row's logsumexp in base 2."""
    parts: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    program, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    sequence, kv_head = program // (parts * KV_HEADS), program // parts % KV_HEADS
    member = program % parts * HEADS + tl.arange(0, HEADS)
    head, column = program // parts * GROUP + member, tl.arange(0, COLUMNS)[None, :]
    in_head = (column < SIZE) | (SIZE == COLUMNS)
    in_q = (member < GROUP)[:, None] & in_head
    queries = tl.load(q + head[:, None] * SIZE + column, in_q, 0.0)

    length = tl.minimum(tl.maximum(tl.load(seq_lens + sequence), 0), table_width * BLOCK_SIZE)
    share = tl.cdiv(length.to(tl.int32), splits * TOKENS) * TOKENS
    end = tl.minimum(length.to(tl.int32), (split + 1) * share)
    table = block_table + sequence * table_width
    k_cache += kv_head * k_strides[2] + column
    v_cache += kv_head * v_strides[2] + column

    largest = tl.full((HEADS,), -3.0e38, tl.float32)
    total = tl.zeros((HEADS,), tl.float32)
    result = tl.zeros((HEADS, COLUMNS), tl.float32)
    for first in steps(split * share, end, TOKENS):
        position = first + tl.arange(0, TOKENS)
        block = tl.load(table + position // BLOCK_SIZE, position < end, -1).to(tl.int64)
        readable = (position < end) & (block >= 0) & (block < blocks)
        slot, inside = (position % BLOCK_SIZE).to(tl.int64), readable[:, None] & in_head
        keys = tl.load(k_cache + (block * k_strides[0] + slot * k_strides[1])[:, None], inside, 0.0)
        values = tl.load(
            v_cache + (block * v_strides[0] + slot * v_strides[1])[:, None], inside, 0.0
        )
        scores = dot(queries, tl.trans(keys), tl.zeros((HEADS, TOKENS), tl.float32))
        scores = tl.where(readable[None, :], scores * scale, -float("inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
        total = total * decay + tl.sum(shares, 1)
        result = dot(shares, values, result * decay[:, None])
        largest = raised

    total = tl.where(total == 0, 1.0, total)
    if SPLIT:
        row = head * splits + split
        rows = tl.num_programs(0).to(tl.int64) // parts * GROUP * splits
        tl.store(out + row[:, None] * COLUMNS + column, result / total[:, None], in_q)
        tl.store(out + rows * COLUMNS + row, largest + tl.log2(total), member < GROUP)
    else:
        tl.store(out + head[:, None] * SIZE + column, result / total[:, None], in_q)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partial: tl.tensor,
    out: tl.tensor,
    splits: int,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    head, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64) * splits
    split, column = tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    row, real = head * splits + split, split < splits
    logsumexp = tl.load(partial + rows * COLUMNS + row, real, -float("inf"))
    shares = tl.exp2(logsumexp - tl.max(logsumexp))
    inside = real[:, None] & (column < SIZE)[None, :]
    results = tl.load(partial + row[:, None] * COLUMNS + column[None, :], inside, 0.0)
    merged = tl.sum(results * shares[:, None], 0) / tl.sum(shares)
    tl.store(out + head * SIZE + column, merged, column < SIZE)


@functools.cache
def _processors(device: torch.device) -> int:
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    return getattr(describe(device), "multi_processor_count", 64) if describe else 4


def plan(q: Tensor, *others: object) -> str | None:
    if reason := too_precise(q):
        return reason
    return f"takes heads of at most {MAX_HEAD_SIZE}" if q.shape[2] > MAX_HEAD_SIZE else None


def launch(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float | None,
    out: torch.Tensor,
) -> None:
    if q.is_cpu:
        readable_tokens(k_cache, block_table, seq_lens)
    if not q.numel():
        return
    k_cache, v_cache = (c if c.stride(3) == 1 else c.contiguous() for c in (k_cache, v_cache))
    (batch, heads, size), (blocks, block_size, kv_heads, _) = q.shape, k_cache.shape
    group, table_width = heads // kv_heads, block_table.shape[1]
    programs = batch * kv_heads * -(-group // HEADS)
    wanted = PROGRAMS_PER_PROCESSOR * _processors(q.device) // programs
    splits = max(min(wanted, table_width * block_size // MIN_SPLIT_TOKENS, MAX_SPLITS), 1)
    columns = max(1 << (size - 1).bit_length(), 16)
    tokens = min(max(TILE_BYTES // (columns * q.itemsize), 16), 64)

    partial = out
    if splits > 1:
        partial = q.new_empty(batch * heads * splits * (columns + 1), dtype=torch.float32)
    _attend[(programs, splits)](
        *(q.contiguous(), k_cache, v_cache, block_table.contiguous(), seq_lens.contiguous()),
        *(partial, k_cache.stride(), v_cache.stride(), blocks, table_width),
        scale_of(q, scale) * math.log2(math.e),
        *(kv_heads, group, size, block_size, HEADS, tokens, columns, splits > 1),
        num_stages=MAX_STAGES,  # Half of them go to looking up the blocks.
    )
    if splits > 1:
        slots = max(1 << (splits - 1).bit_length(), 16)
        _merge[(batch * heads,)](partial, out, splits, size, columns, slots)
