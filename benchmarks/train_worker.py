"""One candidate of one row of train.py, in a process of its own."""

import gc
import time
from dataclasses import dataclass

import torch
import train_liger
import train_profile
from train_setups import CANDIDATES, ROWS, Step

STEPS_A_TURN = 3


@dataclass(frozen=True)
class Turn:
    steps_ms: list[float]
    peak_gib: float
    loss: float


class Worker:
    def __init__(self, row: str, candidate: str) -> None:
        self._row, self._candidate = ROWS[row], CANDIDATES[candidate]
        self._autotunes = (row, candidate) == ("moe", "liger")
        self._device = torch.device("cuda")

    def compile(self) -> None:
        """Two layers need every kernel and graph that the whole model does, in little memory."""
        self._must_tune = self._autotunes and not train_liger.recall()
        if not self._must_tune and self._candidate is not CANDIDATES["stock"]:
            small = {"num_hidden_layers": 2, "tie_word_embeddings": True}
            Step(self._row, self._candidate, self._device, **small)()
        _free_memory()

    def load(self) -> None:
        """The GPU is otherwise idle now, as autotuning needs."""
        self._step = Step(self._row, self._candidate, self._device)
        self._step()
        if self._must_tune:
            train_liger.record()
        gc.freeze()  # A full collection of what has been imported takes as long as a step.
        self._rest()

    def turn(self) -> Turn:
        self._step()  # It takes back the memory that the other candidates have used meanwhile.
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        steps_ms = []
        for _ in range(STEPS_A_TURN):
            self._step.model.zero_grad()
            start = time.perf_counter()
            loss = self._step.accumulate().item()
            steps_ms.append((time.perf_counter() - start) * 1e3)
        peak_gib = torch.cuda.max_memory_allocated() / 2**30
        self._rest()
        return Turn(steps_ms, peak_gib, loss)

    def profile(self) -> dict[str, float]:
        self._step()
        kernels = train_profile.kernels_ms(lambda: self._step().item())
        self._rest()
        return kernels

    def _rest(self) -> None:
        self._step.model.zero_grad()
        torch.cuda.empty_cache()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


_worker: Worker


def start(row: str, candidate: str) -> None:
    global _worker
    _worker = Worker(row, candidate)


def call(method: str) -> object:
    return getattr(_worker, method)()
