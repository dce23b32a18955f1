"""What the import linter cannot see of the layers."""

import re
from pathlib import Path

import pytest

import opforge

SOURCE = Path(opforge.__file__).parent
FRAMEWORK = re.compile("torch|mindspore|jax|xla|numpy", re.IGNORECASE)


@pytest.mark.parametrize("layer", ["platforms", "runtime"])
def test_a_layer_below_the_front_ends_names_no_framework(layer):
    files = [p for p in (SOURCE / layer).rglob("*") if p.suffix in (".py", ".pyi", ".h", ".cc")]
    texts = {str(path.relative_to(SOURCE)): path.read_text() for path in files}
    if layer == "platforms":  # The released hooks, and the name that they are imported by.
        del texts["platforms/compat.py"]
        texts["platforms/__init__.py"] = texts["platforms/__init__.py"].replace("TorchDevice", "")

    assert len(texts) > 10
    assert {name: found for name, text in texts.items() if (found := FRAMEWORK.findall(text))} == {}


def test_names_are_still_where_the_first_release_had_them():
    from opforge.contract import FLOATS, operator, require
    from opforge.platforms.base import TorchDevice

    assert (FLOATS, operator, require) == (opforge.FLOATS, opforge.operator, opforge.require)
    assert TorchDevice is opforge.platforms.TorchDevice
