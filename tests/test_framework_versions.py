"""Which installations of a framework are taken, and which refused."""

import sys
from types import ModuleType

import pytest

import opforge
from opforge.frameworks.versions import require


@pytest.fixture
def imported(monkeypatch):
    """A framework's module as a proxy or a bundler leaves it: with no spec and no dist-info."""
    monkeypatch.setitem(sys.modules, "vendors_torch", ModuleType("vendors_torch"))
    return sys.modules["vendors_torch"]


@pytest.mark.parametrize("version", ["2.9.0a0+git1a2b", "2.11.0+metax3.2", "v2.11", "unknown"])
def test_only_a_version_that_is_known_to_be_old_is_refused(imported, version):
    imported.__version__ = version
    require("PyTorch", "vendors_torch")

    imported.__version__ = "2.8.1+corex.4.3"
    with pytest.raises(opforge.Error, match=r"(?s)too old.*2\.9 or later.*2\.8\.1\+corex"):
        require("PyTorch", "vendors_torch")


def test_a_folder_with_a_frameworks_name_is_no_installation(tmp_path, monkeypatch):
    (tmp_path / "stray_jax").mkdir()
    monkeypatch.syspath_prepend(tmp_path)

    for package in ("stray_jax", "absent_jax"):
        with pytest.raises(opforge.Error, match=f"(?s)JAX is not installed.*pip install {package}"):
            require("JAX", package)
