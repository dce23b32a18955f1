import pytest


@pytest.fixture(autouse=True)
def kernels_only(fallbacks):
    """A test of a kernel must not pass because the reference ran in its place."""
