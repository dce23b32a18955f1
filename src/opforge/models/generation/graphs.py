"""What differs on a GPU: a step is replayed from a graph, and tokens reach the host late."""

import contextlib
import logging
import threading
from collections.abc import Callable

import torch

from opforge.frameworks.torch import compat
from opforge.runtime import scope

Step = Callable[[], torch.Tensor]

_log = logging.getLogger("opforge")
_capture_lock = threading.Lock()
_generator_lock = threading.Lock()
_spoiled: list[torch.cuda.CUDAGraph] = []
"""PyTorch's allocators may still point to a graph whose capture failed."""


class Replay:
    """Runs a captured step again. It holds addresses, and none of the tensors that it reads."""

    def __init__(
        self, graph: torch.cuda.CUDAGraph, output: torch.Tensor, calls: list[scope.Record]
    ) -> None:
        self._graph, self._output, self._calls = graph, output, calls

    def __call__(self) -> torch.Tensor:
        self._graph.replay()
        for trace in scope.current.get().traces:
            trace.extend(self._calls)
        return self._output


def capture(step: Step, device: torch.device) -> Replay | None:
    """Record the step without running it. None if this device, or this step, has no graph."""
    if device.type != "cuda":
        return None
    calls: list[scope.Record] = []
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with (
        _capture_lock,
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.Stream(device)),
        scope.entered(scope.current.get()._replace(traces=(calls,))),
    ):
        _begin(graph, pool, device)
        try:
            try:
                output = step()
            finally:
                _end(graph, pool, device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A real fault comes up again when the step runs by itself.
            _log.warning("opforge: this generate() call runs without a CUDA graph: %s", error)
            return None
    return Replay(graph, output, calls)


def _begin(
    graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE", device: torch.device
) -> None:
    """A capture claims the default generator, and other threads' draws would then raise.

    The step draws nothing, so it is given a copy to claim.
    """
    generator = torch.cuda.default_generators[device.index]
    with _generator_lock:
        state = generator.graphsafe_get_state()
        try:
            generator.graphsafe_set_state(generator.clone_state())
            # Other threads may allocate meanwhile, and the garbage collector may free a graph.
            graph.capture_begin(pool, capture_error_mode="relaxed")
        finally:
            generator.graphsafe_set_state(state)


def _end(
    graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE", device: torch.device
) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _spoiled.append(graph)
        with contextlib.suppress(RuntimeError):
            compat.end_allocating_to_pool(device, pool)
        raise


def draw(uniform: torch.Tensor) -> None:
    with _generator_lock:
        uniform.uniform_()


def wait(device: torch.device) -> None:
    """For this thread's stream only. Waiting for the whole device would spoil another's capture."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()


class Mailbox:
    """Brings a step's tokens to the host on a stream of its own, beside the next step."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.is_slow = device.type == "cuda"
        self._device = device
        self._sent: tuple[torch.Tensor, torch.Tensor | None]
        if self.is_slow:
            self._tokens, self._stopped = (
                torch.empty(rows, dtype=dtype, device="cpu", pin_memory=True)
                for dtype in (torch.int64, torch.bool)
            )
            # Streams come from a pool for each priority, and another thread may be capturing on
            # one of the default priority.
            self._stream = torch.cuda.Stream(device, priority=-1)
            self._arrived = torch.cuda.Event()

    def send(self, tokens: torch.Tensor, stopped: torch.Tensor | None) -> None:
        if self.is_slow:
            self._sources = tokens, stopped  # Their memory must not be reused before it is read.
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            with self._stream:
                tokens = self._tokens.copy_(tokens, non_blocking=True)
                if stopped is not None:
                    stopped = self._stopped.copy_(stopped, non_blocking=True)
            self._arrived.record(self._stream)
        self._sent = tokens, stopped

    def receive(self) -> tuple[list[int], list[int] | None]:
        if self.is_slow:
            self._arrived.synchronize()
        tokens, stopped = self._sent
        return tokens.tolist(), None if stopped is None else stopped.tolist()
