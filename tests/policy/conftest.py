import pytest

from opforge.runtime import _caller, registry, selection


@pytest.fixture(autouse=True)
def forget_registrations_and_logs(monkeypatch):
    monkeypatch.setattr(registry, "additions", [])
    monkeypatch.setattr(selection, "_logged", {})
    _caller.clear_cache()
    yield
    _caller.clear_cache()
