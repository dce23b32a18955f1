from typing import Any

from opforge.cli.options import Json, ProjectPath
from opforge.cli.output import print_json, print_table, say
from opforge.errors import Error
from opforge.project.model import open_project
from opforge.runtime import registry
from opforge.runtime.implementations import Implementation
from opforge.runtime.plugins import load_plugins


def command(project: ProjectPath = None, json: Json = False) -> None:
    """Show each operator's implementations, and why any is unavailable here."""
    enrolled = registry.enrol(open_project(project))
    plugins = [{"name": name, "error": error} for name, error in load_plugins().items()]
    operators = [*map(_describe, enrolled.values())]
    if json:
        print_json({"operators": operators, "plugins": plugins})
        return

    ids = list(dict.fromkeys(each["impl"] for op in operators for each in op["implementations"]))
    ids.sort(key=lambda name: ("vendor", "portable", "reference").index(name.partition(".")[0]))
    notes: dict[str, int] = {}

    def cell(operator: dict[str, Any], name: str) -> str:
        for each in operator["implementations"]:
            if each["impl"] == name:
                reason = each["reason"]
                return f"no [{notes.setdefault(reason, len(notes) + 1)}]" if reason else "yes"
        return "-"

    print_table(["operator", *ids], [[op["name"], *(cell(op, i) for i in ids)] for op in operators])
    for reason, number in notes.items():
        say(f"[{number}] {reason}")
    for plugin in plugins:
        say(f"plugin {plugin['name']}: {plugin['error'] or 'loaded'}")


def _describe(operator: registry.Operator) -> dict[str, Any]:
    reasons = {each.id: _why_unavailable(each) for each in operator.implementations()}
    return {
        "name": operator.name,
        "package": operator.package,
        "implementations": [
            {"impl": name, "available": reason is None, "reason": reason}
            for name, reason in reasons.items()
        ],
    }


def _why_unavailable(implementation: Implementation) -> str | None:
    try:
        implementation.folder.contract  # noqa: B018 (a broken op.py disables them all)
        return implementation.why_unavailable()
    except Error as error:
        return str(error)
