"""Run as a program: loads a plugin, and compiles a small graph with its passes.

Its arguments are the library and, as JSON, each pass's kind. It imports nothing of opforge.
"""

import json
import resource
import sys
from collections.abc import Mapping
from typing import Any

import mindspore as ms


def register(library: str, passes: Mapping[str, str], device: str) -> str | None:
    """Gives the pass that MindSpore refused, if any. Its reason goes to MindSpore's log."""
    kinds = ms.graph.CustomPassType
    for name, kind in passes.items():
        pass_type = kinds.PATTERN if kind == "pattern" else kinds.FULL_GRAPH
        if not ms.graph.register_custom_pass(name, library, device, pass_type):
            return name
    return None


def _network(x: Any, y: Any) -> Any:
    shared = ms.ops.matmul(x, y)
    return ms.ops.relu(ms.ops.add(shared, ms.ops.neg(y))) * shared


def main(library: str, passes: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ms.set_device("CPU")  # The parent may hold the accelerator.
    if refused := register(library, json.loads(passes), "all"):
        raise SystemExit(f"MindSpore refused the pass {refused}")
    ones = ms.ops.ones((2, 2), ms.float32)
    ms.jit(_network)(ones, ones).asnumpy()


if __name__ == "__main__":
    main(*sys.argv[1:])
