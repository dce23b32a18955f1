"""accelerate(model, matmul="fp8"): the linear layers of a model's blocks, trained in FP8."""
