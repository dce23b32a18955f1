import pytest

from support.sdks import Machine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with a host compiler and nothing else."""
    return Machine(tmp_path / "machine", monkeypatch)
