from collections.abc import Iterator
from typing import Annotated, Any

from opforge import (
    FLOATS,
    DType,
    LaunchOnly,
    Overwritten,
    Tensor,
    constant,
    float32,
    normal,
    operator,
    require,
    uniform,
)

from ..lists import Shapes, benchmark_shapes, sample_shapes

Moments = Overwritten[Annotated[list[Tensor], FLOATS]]


@operator(dtypes=FLOATS, autocast="none")
def adamw(
    params: Overwritten[list[Tensor]],
    grads: list[Tensor],
    exp_avgs: Moments,
    exp_avg_sqs: Moments,
    step: LaunchOnly[int],
    lr: LaunchOnly[float] = 1e-3,
    beta1: LaunchOnly[float] = 0.9,
    beta2: LaunchOnly[float] = 0.999,
    eps: LaunchOnly[float] = 1e-8,
    weight_decay: LaunchOnly[float] = 1e-2,
    grad_scale: Annotated[Tensor | None, float32] = None,
) -> None:
    """One step of torch.optim.AdamW, in place. `step` counts from 1.

    The moments have the parameters' dtype or float32. Gradients are first multiplied by
    grad_scale [], which clips or unscales them with no pass of its own.
    """
    for name, tensors in (("grads", grads), ("exp_avgs", exp_avgs), ("exp_avg_sqs", exp_avg_sqs)):
        require(len(tensors) == len(params), f"{name} must have a tensor for each of params")
        for i, (tensor, param) in enumerate(zip(tensors, params, strict=True)):
            require(tensor.shape == param.shape, f"{name}[{i}] must have the shape of params[{i}]")
    moments = exp_avgs[0].dtype
    require(exp_avg_sqs[0].dtype == moments, "exp_avg_sqs must have the dtype of exp_avgs")
    require(moments in (params[0].dtype, float32), "exp_avgs must be float32 or as params are")
    require(
        grad_scale is None or grad_scale.ndim == 0, "grad_scale must be one number, of shape []"
    )


def _state(shapes: Shapes, moments: DType | None = None) -> dict[str, Any]:
    return {
        "params": [normal(*shape) for shape in shapes],
        "grads": [normal(*shape) for shape in shapes],
        "exp_avgs": [normal(*shape, std=0.3, dtype=moments) for shape in shapes],
        "exp_avg_sqs": [uniform(*shape, low=0.01, dtype=moments) for shape in shapes],
    }


@adamw.samples
def samples() -> Iterator[dict[str, Any]]:
    # The rates are high, so that an error in the update shows in 16 bits.
    one, several = sample_shapes()
    yield _state(one) | {"step": 1, "lr": 0.5}
    yield _state(several) | {"step": 7, "lr": 0.5, "beta2": 0.8, "eps": 0.1, "weight_decay": 0.3}
    yield _state([(9, 31), (2050,)], float32) | {
        "step": 1000,
        "lr": 0.5,
        "grad_scale": constant(3.0),
        "_label": "float32 moments",
    }


adamw.variants("tiny")


@adamw.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    yield _state(benchmark_shapes(device)) | {"step": 10}
