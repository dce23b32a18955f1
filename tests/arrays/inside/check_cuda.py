"""What the CUDA handler does besides launching: copies, workspace, lengths and failures."""

import jax
import jax.numpy as jnp
import pytest

import opforge.jax

CONTRACT = """
from opforge import LaunchOnly, Tensor, at_most, float32, operator

@operator(dtypes=[float32], bounded=["out"])
def head(x: Tensor, count: LaunchOnly[int]) -> Tensor:
    return x.like([at_most(x.shape[0])])
"""
KERNEL = """
#include <opforge/gpu.h>

#include "op.h"

__global__ void copy(const float* x, float* between, float* out, int64_t count, int64_t* size) {
  for (int64_t i = 0; i < count; ++i) between[i] = x[i];
  for (int64_t i = 0; i < count; ++i) out[i] = between[i];
  *size = count;
}

struct Head {
  Status plan(const Args& args, Plan& plan) {
    plan.set_workspace(args.x.numel() * sizeof(float));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    if (args.count > args.x.numel()) return context.fail("x is too short");
    return opforge::gpu::launch(context, copy, 1, 1, args.x.data<float>(),
                                context.workspace<float>(), args.out.data<float>(), args.count,
                                args.out_size.data<int64_t>());
  }
};

OPFORGE_KERNEL(Head)
"""


def test_a_number_reaches_the_kernel_and_a_length_or_a_failure_comes_back(tmp_path):
    (folder := tmp_path / "src/heads/head").mkdir(parents=True)
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "heads"\n[tool.opforge]\n')
    (folder / "../__init__.py").touch()
    (folder / "op.py").write_text(CONTRACT)
    (folder / "cuda.cu").write_text(KERNEL)
    head, x = opforge.jax.load(tmp_path).head, jnp.arange(1.0, 9.0)

    assert head(x, 3).tolist() == [1, 2, 3]
    assert head(x, jnp.int32(2)).tolist() == [1, 2]
    message = "head failed in the launch of vendor.cuda: x is too short"
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        head(x, 9)
    with pytest.raises(opforge.Error, match="runs on cuda, and the tensors are on cpu"):
        head(jax.device_put(x, jax.devices("cpu")[0]), 3)
