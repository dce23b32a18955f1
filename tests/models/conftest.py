import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def kernels_only(fallbacks):
    """A model must not match the stock one because references ran in place of the kernels."""


@pytest.fixture(autouse=True)
def fresh_compiler():
    """torch.compile stops compiling a function after eight graphs, whichever tests made them."""
    yield
    with warnings.catch_warnings():  # It may be the first to import Inductor, which warns.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.compiler.reset()
