from collections.abc import Iterator
from typing import Annotated, Any

import opforge
from opforge import Tensor, bool_, constant, float32, int64, integers, normal, operator, require


@operator(dtypes=[float32], autocast="none")
def sample(
    logits: Tensor,
    uniform: Tensor | None = None,
    seen: Annotated[Tensor, bool_] | None = None,
    banned: Annotated[Tensor, int64] | None = None,
    repetition_penalty: float = 1.0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    """The next token, int64 [R], for each row of logits [R, V].

    The classes that are seen [R, V] take the penalty, and those in banned [n] are out; ids that are
    no class are ignored. Without uniform, the result is the best class, the lowest of equals.
    Otherwise temperature, top_k, top_p and min_p apply in that order, as in transformers, and
    classes of equal score stay or go together. The result is then the lowest id at which the
    cumulative probability exceeds uniform [R], which is in [0, 1).
    """
    require(logits.ndim == 2, "logits must be [R, V]")
    require(logits.shape[1] > 0, "logits must have a class")
    if uniform is not None:
        require(uniform.shape == logits.shape[:1], "uniform must be [R]")
    if seen is not None:
        require(seen.shape == logits.shape, "seen must have the shape of logits")
    if banned is not None:
        require(banned.ndim == 1, "banned must be [n]")
    require(repetition_penalty > 0, "repetition_penalty must be positive")
    require(temperature > 0, "temperature must be positive; for the argmax, leave uniform out")
    require(top_k >= 0, "top_k must be positive, or 0 for no limit")
    require((top_p >= 0) & (top_p <= 1), "top_p must be from 0 to 1")
    require((min_p >= 0) & (min_p <= 1), "min_p must be from 0 to 1")
    return logits.like(logits.shape[:1], int64)


@sample.check("out")
def is_the_draw_but_for_rounding(
    got: Any,
    expected: Any,
    logits: Any,
    uniform: Any,
    seen: Any,
    banned: Any,
    repetition_penalty: float,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> Any:
    """A cut, or the end of a class's interval, may move by the error of float32 sums."""
    from .reference import penalised, weights_of  # It imports PyTorch, which a contract must not.

    if uniform is None:
        return got == expected
    slack = 1e-4
    scores = (penalised(logits, seen, banned, repetition_penalty) / temperature).cpu().double()
    most = weights_of(scores, top_k, top_p + slack, min_p * (1 - slack))
    least = weights_of(scores, top_k, top_p - slack * (top_p < 1), min(min_p * (1 + slack), 1))
    ids, uniform = got.cpu()[:, None], uniform.cpu()[:, None]
    at = ids.clamp(0, logits.shape[1] - 1)

    before, after = (least.cumsum(1) - least).gather(1, at), _from(least, at) - least.gather(1, at)
    through = most.cumsum(1).gather(1, at)
    begin, end = before / (before + _from(most, at)), through / (through + after)
    drawn = (most.gather(1, at) > 0) & (begin - slack <= uniform) & (uniform <= end + slack)
    return ((ids == at) & drawn)[:, 0]


def _from(weights: Any, at: Any) -> Any:
    return weights.flip(1).cumsum(1).flip(1).gather(1, at)


def _case(
    rows: int, classes: int, draw: bool = True, penalty: bool = False, **options: Any
) -> dict[str, Any]:
    call = {"logits": normal(rows, classes, std=3.0), "_gradients": []}
    if draw:
        call["uniform"] = opforge.uniform(rows)
    if penalty:
        call |= {"seen": integers(rows, classes, high=2), "repetition_penalty": 1.7}
    label = " ".join(f"{name}={value}" for name, value in options.items())
    return call | options | {"_label": label if draw else "argmax"}


@sample.samples
def samples() -> Iterator[dict[str, Any]]:
    banned = {"banned": constant([2, -1, 0, 1 << 40])}
    yield _case(2, 9001, draw=False, penalty=True)
    yield _case(3, 9001, temperature=0.7, top_k=50, top_p=0.9)
    yield _case(2, 4500, penalty=True, temperature=2.0, top_p=0.8)
    yield _case(6, 5, penalty=True) | banned
    yield _case(3, 130, top_k=200, min_p=0.05)
    yield _case(2, 1, top_p=0.0)
    ties = {"logits": constant([[3.0, 1.0, 3.0, 1.0, 1.0, -2.0], [9.0, -0.0, 9.0, 0.0, 0.0, -1.0]])}
    yield _case(2, 6, draw=False) | ties | banned
    yield _case(2, 6, top_k=1) | ties | banned | {"uniform": constant([0.0, 1 - 2**-24])}
    yield _case(0, 4)


@sample.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    classes = 49152 if device == "cpu" else 128256
    yield _case(1, classes, draw=False)
    yield _case(1, classes, temperature=0.7, top_k=50, top_p=0.9)
    yield _case(1, classes, temperature=0.7, top_p=0.9)
    yield _case(8, classes, penalty=True, top_k=50)
