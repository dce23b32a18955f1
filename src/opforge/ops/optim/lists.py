"""The lists of tensors on which the multi-tensor operators are checked and timed."""

from collections.abc import Iterator

Shapes = list[tuple[int, ...]]


def sample_shapes() -> Iterator[Shapes]:
    yield [(5, 8)]
    yield [(33, 127), (), (0, 4), (2, 3, 16), (40001,)]


def layer_shapes(hidden: int, intermediate: int, key_width: int) -> Shapes:
    """The parameters of one Llama layer."""
    attention: Shapes = [(hidden, hidden), (key_width, hidden)] * 2
    mlp: Shapes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
    return [*attention, *mlp, (hidden,), (hidden,)]


def benchmark_shapes(device: str) -> Shapes:
    return (
        layer_shapes(576, 1536, 192) * 8 if device == "cpu" else layer_shapes(2048, 8192, 512) * 4
    )
