import pytest

from . import stored


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds what users stored, and the cache in which it is built."""
    folder = tmp_path_factory.mktemp("released")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPFORGE_CACHE_DIR", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="module")
def project(folder):
    return stored.project(folder)


@pytest.fixture(scope="module")
def wheel(project, folder):
    return stored.wheel(project, folder)


@pytest.fixture(scope="module")
def plugin(folder):
    return stored.plugin(folder)
