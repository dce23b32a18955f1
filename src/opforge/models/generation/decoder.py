"""Runs the steps of one call in a workspace, and moves to a larger one when that is full."""

import functools
from typing import Any

import torch

from opforge import ops
from opforge.models.generation import caches, graphs, prompt
from opforge.models.generation.architecture import Architecture
from opforge.models.generation.kernels import Rehearsal
from opforge.models.generation.products import Matrices
from opforge.models.generation.recording import Recording
from opforge.models.generation.request import Request
from opforge.models.generation.step import Step
from opforge.models.generation.workspace import Layout, Pool
from opforge.runtime import scope

ROOM_AHEAD = 512
"""The fewest tokens that room is made for at a time. max_new_tokens is often far too generous."""


class Decoder:
    """Its workspace goes back to the pool only from `finish`, so after an error it is freed."""

    def __init__(
        self,
        architecture: Architecture,
        originals: list[Matrices],
        matrices: list[Matrices],
        pool: Pool,
        request: Request,
        final_length: int,
    ) -> None:
        """The prompt reads `originals`, and new tokens read `matrices`."""
        self._architecture, self._pool = architecture, pool
        self._originals, self._matrices = originals, matrices
        self._layout = Layout.of(architecture, len(request.ids))
        self.device = self._layout.device
        self._length, self._final_length = request.length, final_length
        self._run: graphs.Step | None
        self._take_workspace(ROOM_AHEAD)
        if self._workspace.key != self._key:
            self._rehearse()

    @property
    def buffers(self) -> caches.Buffers:
        return self._workspace.buffers

    def start(self, model: Any, request: Request) -> torch.Tensor:
        """Run the prompt. Gives the float32 logits that follow it."""
        space = self._workspace
        _send(request.starts, space.starts)
        if (positions := prompt.short_positions(self._architecture, request)) is None:
            logits, cache = prompt.prefill(model, request)
            caches.load(cache, space.buffers, request.length)
        else:
            if request.cached:
                caches.load(request.cache, space.buffers, request.cached)
            _send([request.cached], space.slot)
            tokens = request.ids[:, -positions.shape[1] :].to(self.device)
            logits = self._step.run_prompt(ops, self._originals, tokens, positions.to(self.device))
        _send([*request.positions, request.length], space.counters)
        return logits

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """The logits that follow these tokens. They last until the next step."""
        if self._length == self._workspace.capacity:
            self._grow()
        self._run = self._run or self._fastest_step()
        self._workspace.tokens.copy_(tokens)
        self._length += 1
        return self._run()

    def finish(self) -> None:
        graphs.wait(self.device)
        self._pool.give_back(self._workspace)

    def _fastest_step(self) -> graphs.Step:
        if self.device.type == "cpu":
            return Recording(self._step)
        workspace, eager = self._workspace, functools.partial(self._step.run, ops)
        workspace.replay = workspace.replay or graphs.capture(eager, self.device)
        return workspace.replay or eager

    def _take_workspace(self, room: int) -> None:
        length = min(self._length + room, self._final_length)
        self._workspace = self._pool.take(self._layout, length)
        self._step = Step(self._architecture, self._matrices, self._workspace)
        self._key = scope.current.get().policy_key, self._step.key()
        self._run = None
        if self._workspace.key != self._key:
            self._workspace.key = self._workspace.replay = None

    def _rehearse(self) -> None:
        """Raises Unserved if a kernel is missing. It also loads them all, ahead of a capture."""
        workspace, rehearsal = self._workspace, Rehearsal()
        for tensor in (workspace.tokens, workspace.starts, workspace.counters):
            tensor.zero_()
        with scope.entered(scope.current.get()._replace(traces=())):
            rehearsal.sample(self._step.run(rehearsal))
        workspace.key = self._key

    def _grow(self) -> None:
        old = self._workspace
        self._take_workspace(max(ROOM_AHEAD, self._length // 4))
        new = self._workspace
        new.key = self._key
        for targets, sources in zip(new.buffers, old.buffers, strict=True):
            for target, source in zip(targets, sources, strict=True):
                target[:, :, : old.capacity] = source
        new.starts.copy_(old.starts)
        new.counters.copy_(old.counters)
        graphs.wait(self.device)  # The old graph is freed on return.


def _send(numbers: list[int], target: torch.Tensor) -> None:
    target.copy_(torch.tensor(numbers, device="cpu"), non_blocking=True)
