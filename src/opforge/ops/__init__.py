"""Transformer operators: an ordinary opforge project, built on first use."""

from typing import TYPE_CHECKING, Any

import opforge

opforge.export(__name__)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
