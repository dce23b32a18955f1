"""Rewrites recorded/ from the released commit, then runs these tests against that commit.

    cd tests && python -m released.record

It is needed only when the record is to hold more. The tests themselves use no git history.
"""

import ast
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from support import REPOSITORY, cli, python, run, write

from . import RECORDED, stored

COMMIT = "cead8d3"
MODULES = ("opforge", "opforge.ops", "opforge.mindspore", "opforge.platforms")
HEADERS = ("abi.h", "args.h", "dtype.h", "kernel.h")
OTHER_TOOLS = ("CCACHE_", "CMAKE_", "LD_")
"""These variables work whatever opforge's code says."""
TABLES = {
    "": ["list"],
    "build.cpu": ["list"],
    "deps.any": ["deps", "install", "any"],
    "plugins.any": ["build", "--platform", "mindspore"],
}
"""Each sort of table under [tool.opforge], with a command that reads it."""


def check_out(scratch):
    """The release, from git's history, with its caller compiled."""
    release, archive = scratch / "release", scratch / "release.tar"
    run("git", "archive", "--output", archive, COMMIT, cwd=REPOSITORY)
    shutil.unpack_archive(archive, release)
    python(
        "import hatch_build as b, pathlib; root = pathlib.Path('src').resolve();"
        "b.compile_caller(root, root / b.CALLER)",
        cwd=release,
    )
    return release


def main():
    with tempfile.TemporaryDirectory() as scratch:
        release = check_out(Path(scratch))
        env = os.environ | {
            "PYTHONPATH": f"{release}/src:{REPOSITORY}/tests",
            "OPFORGE_CACHE_DIR": f"{scratch}/cache",
        }
        inside = "import sys, released.record; released.record.record(*sys.argv[1:])"
        subprocess.run([sys.executable, "-c", inside, release, scratch], env=env, check=True)
        subprocess.run([sys.executable, "-m", "pytest", "-q", RECORDED.parent], env=env, check=True)


def record(release, scratch):
    """Runs in a process that imports the release."""
    import opforge

    from .surface import commands, native, plugins, variables
    from .surface import python as names

    release, scratch = Path(release), Path(scratch)
    assert Path(opforge.__file__).is_relative_to(release)
    shutil.rmtree(RECORDED, ignore_errors=True)
    project = stored.project(scratch)
    _copy_headers(release, project)
    _copy_manifest(project)
    stored.wheel(project, scratch)
    env = stored.environment(stored.plugin(scratch))

    manual = "\n".join(path.read_text() for path in sorted(release.glob("**/*.md")))
    documented = {n for n in variables.VARIABLE.findall(manual) if not n.startswith(OTHER_TOOLS)}
    calls = {name: _call(contract) for name, contract in _contracts().items()}
    surface = {
        "python": names.names(_python_names(manual)) | {"opforge:__version__": {}},
        "returned": names.returned(),
        "schemas": names.schemas(),
        "calls": calls,
        "plugins": plugins.given(calls, scratch),
        "flags": commands.flags(),
        "variables": {name: {} for name in variables.variables() if name in documented},
        "settings": {table: {"offers": _keys(table, scratch)} for table in TABLES},
        "abi": native.layout(_abi_names(), scratch),
    }
    runs = commands.runs(project, scratch)
    assert {name[8:-7] for name in surface["flags"] if name.endswith(" --json")} <= runs.keys()
    for command, arguments in runs.items():
        surface[f"json {command}"] = commands.document(command, arguments, project, env)
    (RECORDED / "surface.json").write_text(_a_line_for_each_name(surface))


def _contracts(project=None):
    from opforge.project.model import open_library, open_project

    opened = open_project(project) if project else open_library()
    return {name: folder.contract for name, folder in opened.operators.items()}


def _call(contract):
    """The sample in which most arguments are given, with each tensor as a shape and a dtype."""
    import torch

    from opforge.quality.cases import make_cases

    sample = max(contract.sample_cases(), key=len)
    (case,) = make_cases(contract, [sample], contract.dtypes[0], torch.device("cpu"))
    return {
        "signature": contract.signature,
        "count": len(contract.names + contract.outputs + contract.sizes),
        "parameters": contract.names,
        "arguments": [
            {"shape": each.shape, "dtype": str(each.dtype).removeprefix("torch.")}
            if torch.is_tensor(each)
            else each
            for each in case.args
        ],
    }


def _copy_headers(release, project):
    from opforge.build.header import generate_header

    include = release / "src/opforge/include/opforge"
    files = {f"include/opforge/{name}": (include / name).read_text() for name in HEADERS}
    contracts = _contracts() | _contracts(project)
    for name in ("rms_norm", "weigh", "pick"):
        files[f"generated/{name}/op.h"] = generate_header(contracts[name])
    write(RECORDED, files | {".clang-format": "DisableFormat: true\n"})


def _copy_manifest(project):
    """The wheel's other files are the package's own, and the libraries that the manifest lists."""
    with zipfile.ZipFile(stored.build_wheel(project)) as wheel:
        text = wheel.read("oldops/_opforge/manifest.json").decode()
    (RECORDED / "manifest.json").write_text(re.sub(r"sha256:\w+", "sha256:", text))


def _python_names(manual):
    from .surface.python import public

    names = set(MODULES)
    for module in MODULES:
        names |= {f"{module}:{name}" for name in pkgutil.resolve_name(module).__all__}
    for line in re.findall(r"(?m)^from opforge\S* import .*", manual):
        (statement,) = ast.parse(line).body
        names |= {f"{statement.module}:{alias.name}" for alias in statement.names}
    platform, backend = "opforge.platforms:Platform", "opforge.packaging.backend"
    names |= {f"{platform}.{name}" for name in public(pkgutil.resolve_name(platform))}
    hooks = [n for n in dir(pkgutil.resolve_name(backend)) if n.startswith(("build_", "prepare_"))]
    return sorted(names | {f"{backend}:{hook}" for hook in hooks})


def _abi_names():
    header = re.sub(r"(?s)/\*.*?\*/", "", (RECORDED / "include/opforge/abi.h").read_text())
    names = [*re.findall(r"(OPFORGE_\w+) (?:= )?\d", header), "opforge_kernel"]
    for struct, body in re.findall(r"(?s)typedef struct (\w+) \{(.*?)\} \1;", header):
        fields = [a or b for a, b in re.findall(r"\(\*(\w+)\)|(\w+);", body)]
        if "as" in fields:  # The members of a union.
            fields[3:] = [f"as.{field}" for field in fields[3:-1]]
        grows = "size" in fields
        names += [struct] * (not grows) + [f"{struct}.{f}" for f in fields if f != "reserved"]
    return names


def _keys(table, scratch):
    """The release lists a table's keys when it meets one that resembles none of them."""
    heading = f"tool.opforge.{table}".rstrip(".")
    home = write(
        scratch / "any", {"pyproject.toml": f"[{heading}]\nzzzz = 1", "any/__init__.py": ""}
    )
    said = cli(*TABLES[table], cwd=home, check=False).stderr
    return re.search(r"choose from (.*)", said)[1].split(", ")


def _a_line_for_each_name(surface):
    def section(facts):
        return ",\n".join(f"    {json.dumps(name)}: {json.dumps(facts[name])}" for name in facts)

    sections = [f'  "{name}": {{\n{section(facts)}\n  }}' for name, facts in surface.items()]
    return "{\n" + ",\n".join(sections) + "\n}\n"


if __name__ == "__main__":
    main()
