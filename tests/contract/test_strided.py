"""opforge::Strided reads a tensor in any layout."""

import pytest
import torch

import opforge
from support import write

CONTRACT = """
    from opforge import Tensor, float32, operator

    @operator(dtypes=[float32])
    def packed(x: Tensor) -> Tensor:
        return x.like()
"""
KERNEL = """
    #include <opforge/strided.h>
    #include "op.h"

    struct Packed {
      static constexpr bool strided = true;
      Status launch(const Args& args, const Context&) const {
        const opforge::Strided<const float, int16_t> x(args.x);
        const opforge::Strided<float> out(args.out);
        for (int64_t i = 0; i < args.x.numel(); ++i) out[i] = x[i];
        return ok;
      }
    };
    OPFORGE_KERNEL(Packed)
"""


def test_any_layout_is_read_and_a_tensor_that_does_not_fit_is_refused(scaffold):
    write(scaffold / "src/myops/packed", {"op.py": CONTRACT, "cpu.cc": KERNEL})
    packed, x = opforge.load(scaffold).packed, torch.randn(3, 4, 5)

    for view in (x, x.permute(2, 0, 1), x[1:, ::2, 3], x[:, :1].expand(3, 7, 5), x[0, 0, 0], x[:0]):
        assert torch.equal(packed(view), view)
    for large in (
        torch.ones(1).expand(2**15),
        torch.ones(2**15 + 1)[:: 2**15],
        torch.ones([1] * 17),
    ):
        with pytest.raises(opforge.Error, match="too large for the kernel's index type"):
            packed(large)
