"""The first promise: a program written against the release keeps working."""

import pytest

from . import released, stored
from .growth import breaks
from .surface import commands, native, python, variables

RELEASED = released()
COMMANDS = [name.removeprefix("json ") for name in RELEASED if name.startswith("json ")]


def test_python_names_and_their_parameters():
    assert breaks(RELEASED["python"], python.names(RELEASED["python"])) == []


def test_the_attributes_of_returned_objects():
    assert breaks(RELEASED["returned"], python.returned()) == []


def test_the_schemas_in_torch_ops():
    assert breaks(RELEASED["schemas"], python.schemas()) == []


def test_commands_and_flags():
    assert breaks(RELEASED["flags"], commands.flags()) == []


def test_environment_variables():
    assert breaks(RELEASED["variables"], variables.variables()) == []


def test_the_c_abi(tmp_path):
    assert breaks(RELEASED["abi"], native.layout(RELEASED["abi"], tmp_path)) == []


@pytest.fixture(scope="module")
def runs(project, wheel, folder):
    return commands.runs(project, folder)


@pytest.mark.parametrize("command", COMMANDS)
def test_json_keys(command, runs, project, plugin):
    today = commands.document(command, runs[command], project, stored.environment(plugin))

    assert breaks(RELEASED[f"json {command}"], today) == []
