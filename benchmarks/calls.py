"""The host's cost of a call, beside torch.add: python benchmarks/calls.py [DEVICE]"""

import itertools
import sys

import torch

import opforge
from opforge import ops
from opforge.quality.timing import Candidate, describe_machine, measure


def main() -> None:
    device = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cpu")
    hidden, dtype = (8, torch.float32) if device.type == "cpu" else (4096, torch.bfloat16)
    x = torch.randn(1, hidden, dtype=dtype, device=device)
    weight = torch.randn(hidden, dtype=dtype, device=device)
    parameter = torch.nn.Parameter(weight)
    new_eps = (1e-6 + step * 1e-15 for step in itertools.count())

    candidates = {
        "torch.add": Candidate(lambda: torch.add(x, x)),
        "ops.rms_norm": Candidate(lambda: ops.rms_norm(x, weight)),
        "  inside a policy block": Candidate(
            lambda: ops.rms_norm(x, weight),
            lambda: opforge.policy(per_op={"rms_norm": ["vendor", "reference"]}, strict=True),
        ),
        "  under autocast": Candidate(
            lambda: ops.rms_norm(x, weight), lambda: torch.autocast(device.type)
        ),
        "  recording a gradient": Candidate(lambda: ops.rms_norm(x, parameter)),
        "  through torch.ops": Candidate(lambda: torch.ops.opforge.rms_norm.default(x, weight)),
        "  missing the plan cache": Candidate(lambda: ops.rms_norm(x, weight, next(new_eps))),
    }
    timings = measure(candidates, device, rounds=25)
    print(f"{describe_machine(device)}, {dtype}[1, {hidden}]")
    for name, timing in timings.items():
        ratio = timing.wall_us / timings["torch.add"].wall_us
        print(f"{name:26} {timing.wall_us:7.2f} us {ratio:6.2f}x")


if __name__ == "__main__":
    main()
