"""Reads the offsets that divide rows into groups."""

import itertools

import torch

from opforge import Error


def group_slices(offsets: torch.Tensor, rows: int) -> list[slice]:
    """Each group's rows, after a wait. Bad offsets raise on the CPU and are clamped elsewhere."""
    edges = [0]
    for group, end in enumerate(offsets.tolist()):
        if offsets.device.type == "cpu" and not edges[-1] <= end <= rows:
            raise Error(
                "offsets is out of range",
                needs=f"each group's end row, never falling, from 0 to {rows}",
                found=f"{end} at [{group}]" + (f", after {edges[-1]}" if group else ""),
            )
        edges.append(min(max(end, edges[-1]), rows))
    return [slice(start, end) for start, end in itertools.pairwise(edges)]


def check_offsets(offsets: torch.Tensor, rows: int) -> None:
    if offsets.device.type == "cpu":
        group_slices(offsets, rows)
