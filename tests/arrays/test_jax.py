"""Operators under real JAX, in an environment that has no torch."""

import importlib.util
import os
import sys

import pytest

from support import REPOSITORY, cli, docs, python, run, wheels
from support.arrays import VENV, under_jax, write_kinds
from support.mindspore import script

INSIDE = REPOSITORY / "tests/arrays/inside"
PYTEST = ("-m", "pytest", "-c", os.devnull, "--rootdir", INSIDE, "--noconftest", "-q", "--tb=short")
PYTEST += ("-p", "no:cacheprovider", "--show-capture=no")


def test_without_jax_the_error_says_what_to_install():
    code = "import sys, opforge.jax; sys.modules['jax'] = None; opforge.jax.load()"
    assert "pip install jax" in python(code, check=False).stderr


@pytest.mark.slow
def test_calls_and_the_library_on_the_cpu(tmp_path):
    from support.recorded import record_library

    env = {
        "PROJECT": write_kinds(tmp_path / "myops"),
        "RECORDED_CASES": record_library(tmp_path / "cases", samples_each=1),
        "PLATFORM": "cpu",
        "JAX_NUM_CPU_DEVICES": 2,
        "JAX_DISABLE_MOST_OPTIMIZATIONS": 1,
    }
    under_jax(*PYTEST, INSIDE / "check_calls.py", INSIDE / "check_library.py", env=env)


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX for CUDA")
def test_the_library_on_a_gpu(tmp_path):
    from support.recorded import record_library

    env = {
        "RECORDED_CASES": record_library(tmp_path / "cases", "cuda", samples_each=1),
        "PLATFORM": "cuda",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    }
    run(sys.executable, *PYTEST, INSIDE / "check_cuda.py", INSIDE / "check_library.py", env=env)


@pytest.mark.slow
def test_our_declarations_match_jaxlibs_header():
    (include,) = VENV.glob("lib/*/site-packages/jaxlib/include")
    ours = REPOSITORY / "src/opforge/frameworks/jax/native"
    run("c++", "-std=c++17", "-fsyntax-only", f"-I{include}", f"-I{ours}", INSIDE / "layout.cc")


@pytest.mark.slow
def test_the_manuals_examples_run(tmp_path):
    cli("new", tmp_path / "myops")
    examples = docs.blocks("docs/jax.md", "python")
    said = [
        line.partition("  # ")[2] for line in "".join(examples).splitlines() if "print(" in line
    ]
    assert under_jax("-c", "\n".join(examples), cwd=tmp_path).stdout.splitlines() == said


CALL = """
import importlib.util, pathlib, sys, myops
{}
assert (importlib.util.find_spec("torch") is None) == ("torch" not in sys.modules)
maps = pathlib.Path("/proc/self/maps").read_text().split()
print(out.tolist(), grad.tolist(), *{{word for word in maps if word.startswith(myops.__path__[0])}})
"""
UNDER_TORCH = """
import torch
x = torch.ones(3, requires_grad=True)
out = myops.scale_add(x, x, alpha=2.0)
(grad,) = torch.autograd.grad(out.sum(), x)
"""
UNDER_JAX = """
import jax, opforge.jax
ops, x = opforge.jax.load(myops), jax.numpy.ones(3)
out = ops.scale_add(x, x, alpha=2.0)
grad = jax.jit(jax.grad(lambda x: ops.scale_add(x, x, alpha=2.0).sum()))(x)
"""
UNDER_MINDSPORE = """
import mindspore as ms, opforge.mindspore
fused, x = opforge.mindspore.load(myops), ms.ops.ones(3)
out = fused.scale_add(x, x, alpha=2.0)
grad = ms.grad(lambda x: fused.scale_add(x, x, alpha=2.0).sum())(x)
"""


@pytest.mark.slow
def test_one_wheel_runs_under_pytorch_jax_and_mindspore(tmp_path, monkeypatch):
    cli("new", tmp_path / "myops")
    monkeypatch.setenv("OPFORGE_WHEEL_PLATFORMS", "cpu")
    site = wheels.unpack(wheels.build_wheel(tmp_path / "myops"), tmp_path / "site")
    (library,) = site.rglob("*.so")
    (work := tmp_path / "work").mkdir()
    env = {"OPFORGE_BUILD": "never", "OPFORGE_CACHE_DIR": tmp_path / "empty"}

    runs = [
        python(CALL.format(UNDER_TORCH), env={**env, "PYTHONPATH": site}, cwd=work),
        under_jax("-c", CALL.format(UNDER_JAX), path=[site], env=env, cwd=work),
        script(work, CALL.format(UNDER_MINDSPORE), path=[site], env=env),
    ]

    assert [done.stdout for done in runs] == [f"{[3.0] * 3} {[3.0] * 3} {library}\n"] * 3
