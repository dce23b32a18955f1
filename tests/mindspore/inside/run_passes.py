"""Compiles graphs before and after registering a project's passes, and prints what they hold."""

import json
import os
import re
import sys
from pathlib import Path

os.environ["MS_DEV_SAVE_GRAPHS"] = "1"

import mindspore as ms
import numpy as np

import opforge.mindspore

marked = ms.ops.Exp().add_prim_attr("duplicate_on_multiple_users", True)


class Network(ms.nn.Cell):
    def construct(self, x, y):
        shared, unmarked = marked(x), ms.ops.Cos()(x)
        three_uses = ms.ops.sin(shared) * ms.ops.tanh(shared) * ms.ops.mul(shared, shared)
        two_uses = ms.ops.sin(unmarked) * unmarked
        return three_uses * two_uses, ms.ops.add(x, ms.ops.neg(y))


class Training(ms.nn.Cell):
    """The forward and the backward pass both use a marked result, behind a Depend."""

    def loss(self, x, y):
        return ms.ops.sin(x * ms.ops.depend(marked(y), ms.ops.Cos()(y)))

    def construct(self, x, y):
        return ms.value_and_grad(self.loss)(x, y)


def observe(network):
    """The results, and how often each operator is in the graph that the back end runs."""
    for dump in Path().rglob("*.ir"):
        dump.unlink()
    x = ms.Tensor(np.linspace(-1, 1, 6, dtype=np.float32))
    results = [result.asnumpy().tolist() for result in network()(x, x[::-1].copy())]
    (dump,) = Path().rglob("graph_build*.ir")
    operators = re.findall(r"^ *%\d+\(.*\) = (?:PrimFunc_)?(\w+)\(", dump.read_text(), re.MULTILINE)
    counts = {name: operators.count(name) for name in ("Exp", "Cos", "Add", "Neg", "Sub")}
    return {"results": results, "counts": counts}


ms.set_context(mode=ms.GRAPH_MODE)
before = [observe(Network), observe(Training)]
library = opforge.mindspore.register_plugin(sys.argv[1], "passes")
assert opforge.mindspore.register_plugin(sys.argv[1], "passes") == library
after = [observe(Network), observe(Training)]
print(json.dumps({"before": before, "after": after, "library": str(library)}))
