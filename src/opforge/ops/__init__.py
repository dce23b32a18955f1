"""Transformer operators: an ordinary opforge project, built on first use."""

from typing import TYPE_CHECKING

import opforge

opforge.export(__name__)

if TYPE_CHECKING:
    from ._operators import *  # noqa: F403
