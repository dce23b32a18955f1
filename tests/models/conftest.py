import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """torch.compile stops compiling a function after eight graphs, whichever tests made them."""
    yield
    torch.compiler.reset()
