from collections.abc import Iterator


def splits() -> Iterator[dict[str, int]]:
    yield {"x": 0, "out": 0}
    yield {"x": 1, "out": 1}
    yield {"x": 2, "out": 2, "sin": -2, "cos": -2}
