"""Calls the library's rms_norm, which the plugin has given three more implementations."""

import torch

import opforge
from opforge import ops

for dtype, impl in [
    (torch.float32, "vendor.finished"),
    (torch.bfloat16, "vendor.source"),
    (torch.float64, "vendor.python"),
]:
    x, weight = torch.randn(3, 37, dtype=dtype), torch.randn(37, dtype=dtype)
    with opforge.trace() as calls:
        results = [ops.rms_norm(x, weight, 0.5), torch.ops.opforge.rms_norm(x, weight, eps=0.5)]
    assert [call.impl for call in calls] == [impl, impl], calls
    for result in results:
        torch.testing.assert_close(result, torch.rms_norm(x, (37,), weight, 0.5))

_, rejected = opforge.which(ops.rms_norm, x[:, ::2], weight[::2])
assert rejected["vendor.python"] == "takes dense rows of float64", rejected
print("done")
