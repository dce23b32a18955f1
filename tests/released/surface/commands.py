"""Commands, their arguments and flags, and the keys of what they print as JSON."""

import json
import shutil

import typer.main

from opforge.cli.app import make_app
from support import cli, write

DATA = ("libraries",)
"""Objects whose keys depend on the machine."""


def flags(command=None, name="opforge"):
    command = command or typer.main.get_command(make_app())
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option"]
    # A user cannot see an argument's name, only its place.
    places = [f"argument{i}{'=None' * (not each.required)}" for i, each in enumerate(arguments)]
    found = {
        name: {
            "signature": f"({', '.join(places)})",
            "demands": [option.opts[0] for option in options if option.required],
        }
    }
    for option in options:
        choices = getattr(option.type, "choices", ())
        offers = {"offers": list(map(str, choices))} if choices else {}
        for spelling in (*option.opts, *option.secondary_opts):
            found[f"{name} {spelling}"] = offers | {
                "takes": "nothing" if option.is_flag else "values" if option.multiple else "value",
                "default": json.dumps(option.default),
            }
    for word, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{name} {word}")
    return found


def runs(project, folder):
    """For each command, arguments with which every list in its JSON has an entry."""
    write(
        folder,
        {
            "old/api.h": "int area(int side);\nint side(int area);\n",
            "new/api.h": "int area(int width, int height);\nint root(int area);\nint int (;\n",
            "user.cc": "#include <api.h>\nint main() { return area(2); }\n",
            "build.log": "a.cc:1:10: fatal error: absent.h: No such file or directory\n",
            "prefix/include/offset.h": "",
        },
    )
    shutil.copytree(project / "third_party", folder / "prefix/lib")
    unloadable = shutil.copy(folder / "wheel/oldops/_opforge/cpu/weigh.so", folder)
    return {
        "abi check": [unloadable],
        "abi diff": [folder / "old", folder / "new", "--used-by", folder / "user.cc"],
        "bench": ["--device", "cpu", "--op", "pick", "--dtype", "float32", "--rounds", "2"],
        "build": ["--platform", "cpu", "--platform", "mindspore"],
        "deps install": ["offset"],
        "doctor": ["--require", "cpu"],
        "env": ["--platform", "cpu"],
        "explain": [folder / "build.log"],
        "list": [],
        "new": [folder / "fresh"],
        "verify": ["--device", "cpu", "--op", "weigh", "--expect", "weigh=vendor.cpu"],
        "build nowhere": [],  # A command that cannot start.
    }


def document(command, arguments, project, env):
    """The exit status of one run, and the path and type of each value in its JSON."""
    env = env | {"OFFSET_PREFIX": project.parent / "prefix", "TORCH_COMPILE_DISABLE": 1}
    flag = "--format=json" if command == "env" else "--json"
    done = cli(*command.split(), *arguments, flag, cwd=project, env=env, check=False)
    assert done.stdout, done.stderr
    found = {"exit status": {"value": done.returncode}}
    for path, value in _values(json.loads(done.stdout), ""):
        facts = found.setdefault(path, {})
        if value is not None:
            facts["is"] = "number" if type(value) in (int, float) else type(value).__name__
    return found


def _values(value, path):
    if isinstance(value, list):
        inside = [(f"{path}[]", item) for item in value]
    elif isinstance(value, dict) and path.lstrip(".") not in DATA:
        inside = [(f"{path}.{key}", item) for key, item in value.items()]
    else:
        inside = []
    for place, item in inside:
        yield place, item
        yield from _values(item, place)
