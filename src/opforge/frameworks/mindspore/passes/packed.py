"""Plugins in a wheel: each library, beside a record of the MindSpore that it was built for."""

import json
from pathlib import Path

from opforge.digests import file_digest
from opforge.errors import BuildError, Error
from opforge.folders import cache_root, replace_file
from opforge.frameworks.mindspore.passes.building import build_plugins
from opforge.frameworks.mindspore.passes.installation import Abi, Installation, find_installation
from opforge.frameworks.mindspore.passes.settings import Plugin, read_plugins
from opforge.progress import say
from opforge.project.manifest import FOLDER
from opforge.project.model import Project

_FOLDER = f"{FOLDER}/plugins"
_ABI_KEYS = ("version", "commit", "processor", "cxx11_strings", "string_sets")
"""What wheels call the fields of Abi, in their order."""


def pack_plugins(project: Project) -> dict[str, Path]:
    """Build the plugins, and give the files to pack by their paths inside the package."""
    plugins, files = read_plugins(project), {}
    for outcome in build_plugins(project, lambda title: say(f"building {title} ...")):
        name = outcome.name
        if outcome.path is not None:
            say(f"{outcome.status} the plugin {name}")
            files[f"{_FOLDER}/{name}.so"] = outcome.path
            files[f"{_FOLDER}/{name}.json"] = _record(outcome.path, find_installation().abi)
        elif outcome.status == "skipped":
            say(f"skipped the plugin {name}: {outcome.reason}")
        elif plugins[name].optional:
            say(f"WARNING: the optional plugin {name} FAILED, and the wheel will not have it")
            say(f"WARNING: {outcome.reason}")
        else:
            raise BuildError(f"no wheel was made, because a plugin failed\n{outcome.reason}")
    return files


def packed_library(project: Project, plugin: Plugin, installation: Installation) -> Path:
    """An installed package's plugin, if it is whole and was built for this very MindSpore."""
    library = project.root / _FOLDER / f"{plugin.name}.so"
    record_path = library.with_suffix(".json")
    subject = f"the plugin {plugin.name} of {project.package}"
    rebuild = f"install {project.package} from source, with MINDSPORE_ROOT={installation.root}"
    if not library.exists() and not record_path.exists():
        raise Error(f"{subject} was left out of its wheel: it was skipped or failed", fix=rebuild)
    try:
        record = json.loads(record_path.read_bytes())
        built_for = Abi(*(record["mindspore"][key] for key in _ABI_KEYS))
        whole = file_digest(library) == record["sha256"]
    except (OSError, ValueError, LookupError, TypeError):
        whole = False
    if not whole:
        raise Error(f"{subject} is damaged", found=str(library), fix=f"reinstall {project.package}")
    if built_for != installation.abi:
        raise Error(
            f"{subject} was built for another MindSpore",
            needs=str(built_for),
            found=str(installation.abi),
            fix=f"install that MindSpore, or {rebuild}",
        )
    return library


def _record(library: Path, abi: Abi) -> Path:
    digest = file_digest(library)
    path = cache_root() / "plugins" / f"{digest[:20]}-{abi.version}-{abi.commit}.json"
    built_for = dict(zip(_ABI_KEYS, abi, strict=True))
    text = json.dumps({"sha256": digest, "mindspore": built_for}, indent=2) + "\n"
    current = path.is_file() and path.read_text() == text
    return path if current else replace_file(path, text.encode())
