"""A kernel that crashes is reported with its sample and layout, and the run goes on."""

import json
import os
import select
import signal
import subprocess
import sys

import pytest

from support import cli, edit, python
from support.verifying import add_operator, unary

NEGATE = "def f(x): return -x"
CONTRACT = unary("normal(3, 5)", "[float32]")


def report(*arguments):
    done = cli("verify", "--json", *arguments, check=False)
    assert done.returncode == 1, done.stderr
    return [
        (each["op"], each["impl"], each["detail"]) for each in json.loads(done.stdout)["results"]
    ]


def test_a_segfault_in_a_native_kernel(scaffold):
    fault = 'puts("noise"); fflush(stdout); if (args.x.numel() == 7) *(volatile int*)0 = 0;'
    edit(scaffold / "src/myops/scale_add/cpu.cc", "return ok;", fault + "return ok;")

    assert report(scaffold, "--device=cpu") == [
        (
            "scale_add",
            "vendor.cpu",
            "float32[7], contiguous: crashed with signal 11 (Segmentation fault)",
        ),
        ("scale_add", "reference.torch", ""),
    ]


def test_each_way_of_dying_is_blamed_on_its_cause(tmp_path):
    sticky = """
        class Broken(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, *args, **kwargs):
                raise RuntimeError("an illegal memory access")

        def f(x):
            Broken().__enter__()  # As after a sticky CUDA error, every later call fails.
            return -x
    """
    exits = "def f(x): return os._exit(0) if x.stride(1) == 2 else -x"
    add_operator(tmp_path, "f", CONTRACT, NEGATE, exits=exits, sticky=sticky, sound=NEGATE)
    contract = CONTRACT.replace("def f", "def g").replace("@f", "@g")
    add_operator(tmp_path, "g", contract, "def g(x): os.abort()", sound="def g(x): return -x")

    assert report(tmp_path, "--device=cpu") == [
        ("f", "portable.exits", "float32[3, 5], stepped: exited with status 0"),
        ("f", "portable.sound", ""),
        (
            "f",
            "portable.sticky",
            "float32[3, 5], contiguous: RuntimeError: an illegal memory access",
        ),
        ("f", "reference.torch", ""),
        ("g", "contract", "float32[3, 5], in the reference: crashed with signal 6 (Aborted)"),
    ]


@pytest.mark.gpu
def test_an_illegal_address_on_the_gpu(scaffold):
    edit(scaffold / "src/myops/scale_add/gpu.cu", "args.out.data<T>()", "reinterpret_cast<T*>(256)")

    (_, impl, detail), reference = report(scaffold, "--device=cuda")

    assert impl == "vendor.cuda" and detail.startswith("float32[], contiguous")
    assert "illegal memory access" in detail
    assert reference == ("scale_add", "reference.torch", "")


def test_only_the_worker_imports_pytorch(tmp_path):
    code = """
        import atexit, sys
        from opforge.cli.app import main
        atexit.register(lambda: print("torch" in sys.modules))
        main()
    """
    add_operator(tmp_path, "f", CONTRACT, NEGATE)

    done = python(code, "verify", tmp_path, "--device=cpu")

    assert done.stdout.splitlines() == ["ok    f reference.torch: 7 calls", "False"]


def test_what_the_calling_process_registered_is_verified(tmp_path):
    code = """
        import opforge
        from opforge.cli.app import main
        opforge.register("small::f", "portable.mine", lambda x: x + 1)
        main()
    """
    add_operator(tmp_path, "f", CONTRACT, NEGATE)

    done = python(code, "verify", tmp_path, "--device=cpu", check=False)

    assert done.stdout.startswith("FAIL  f portable.mine: float32[3, 5], contiguous: out is wrong")


def test_a_killed_run_leaves_no_worker(tmp_path):
    hangs = "import time\ndef f(x): print(os.getpid(), flush=True); time.sleep(600)"
    add_operator(tmp_path, "f", CONTRACT, NEGATE, hangs=hangs)
    command = [sys.executable, "-m", "opforge", "verify", tmp_path, "--device=cpu"]

    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        worker = int(run.stdout.readline())
        run.kill()
        try:
            # The pipe closes when its last writer, the worker, has gone.
            assert select.select([run.stdout], [], [], 60)[0] and run.stdout.read() == b""
        except AssertionError:
            os.kill(worker, signal.SIGKILL)
            raise
