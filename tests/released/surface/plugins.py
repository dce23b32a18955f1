"""What a plugin written for the release is given, by each operator of the library.

A registration lasts as long as its process, so this is a program: see `given`.
"""

import json
import sys
from pathlib import Path

from support import REPOSITORY, run

from .. import RECORDED, WRITTEN


def given(calls, folder):
    """calls: for each operator, its kernels' `signature` and `count` of values, its Python
    `parameters`, and the `arguments` of a valid call."""
    command = (sys.executable, "-m", __name__, folder)
    return json.loads(run(*command, input=json.dumps(calls), cwd=REPOSITORY / "tests").stdout)


def _observe(name, call, folder):
    import torch

    import opforge.ops

    def report(*values):
        described = [list(each.shape) if torch.is_tensor(each) else each for each in values]
        raise opforge.Error(f"saw {described}")

    library = folder / f"{name}.so"
    macros = (f'-DSIGNATURE="{call["signature"]}"', f"-DCOUNT={call['count']}")
    options = ("-shared", "-fPIC", f"-I{RECORDED}/include", *macros)
    run("cc", *options, WRITTEN / "describe.c", "-o", library)
    parameters = ", ".join(call["parameters"])
    function = eval(f"lambda {parameters}: report({parameters})", {"report": report})
    arguments = [
        torch.zeros(each["shape"], dtype=getattr(torch, each["dtype"]))
        if isinstance(each, dict)
        else each
        for each in call["arguments"]
    ]
    for kind, source in (("library", library), ("function", function)):
        opforge.register(name, f"vendor.{kind}", source, platform="cpu")
        try:
            with opforge.policy(prefer=f"vendor.{kind}", strict=True):
                getattr(torch.ops.opforge, name)(*arguments)
        except Exception as error:
            yield kind, str(error).rpartition("saw ")[2]


if __name__ == "__main__":
    calls, folder = json.load(sys.stdin), Path(sys.argv[1])
    print(json.dumps({name: dict(_observe(name, call, folder)) for name, call in calls.items()}))
