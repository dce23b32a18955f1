import logging
import os
import sys

import pytest

from support import PROBE, REPOSITORY

# Tests never see the developer's settings. They share one cache, so the library builds once.
for name in [name for name in os.environ if name.startswith("OPFORGE_")]:
    del os.environ[name]
os.environ["OPFORGE_CACHE_DIR"] = str(REPOSITORY / "build/test-cache")
os.environ["CCACHE_DIR"] = str(REPOSITORY / "build/test-ccache")
# Test processes run side by side, and OpenMP threads that spin would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Hundreds of processes import opforge, and each would compile it afresh.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Or Inductor compiles and runs a trial program for each instruction set, in each new cache.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty build cache."""
    path = tmp_path / "cache"
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(path))
    return path


@pytest.fixture
def scaffold(tmp_path, cache):
    """What `opforge new myops` makes, with an empty build cache."""
    from opforge.cli.scaffold import create_project

    create_project(tmp_path / "myops")
    return tmp_path / "myops"


@pytest.fixture(scope="session")
def probe():
    """The operators of projects/probe."""
    import opforge

    return opforge.load(PROBE)


@pytest.fixture
def fallbacks(monkeypatch):
    """Fails the test if a kernel declined a call and the reference ran, except in float64.

    A test that means to fall back reads the reasons in this list, or clears it.
    """
    from opforge.runtime import _caller, selection

    # A fallback is logged only when it is first chosen.
    monkeypatch.setattr(selection, "_logged", {})
    _caller.clear_cache()
    reasons = []

    def note(record):
        message = record.getMessage()
        if "runs its reference" in message and "float64" not in message:
            reasons.append(message)
        return True

    monkeypatch.setattr(logging.getLogger("opforge"), "filters", [note])
    yield reasons
    assert reasons == []


@pytest.fixture
def caplog(caplog):
    """Without the notices of builds, which depend on what the shared cache holds."""

    def is_no_build(record):
        return record.name != "opforge.build"

    caplog.handler.addFilter(is_no_build)
    yield caplog
    caplog.handler.removeFilter(is_no_build)
