"""Builds plugins through the cache, and tells built, skipped and failed apart."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion

from opforge.build.builder import Builder, Outcome
from opforge.errors import BuildError, Error, Unavailable
from opforge.folders import replace_file
from opforge.frameworks.mindspore.passes.installation import Installation, find_installation
from opforge.frameworks.mindspore.passes.request import PLATFORM, PluginRequest
from opforge.frameworks.mindspore.passes.settings import Plugin, read_plugins
from opforge.project.model import Project

_JOB_MEMORY_BYTES = 3 << 29


def build_plugins(
    project: Project, on_start: Callable[[str], None] = lambda title: None
) -> Iterator[Outcome]:
    """Build each plugin for the MindSpore that is found, and copy it to MS_SO_OUTPUT."""
    plugins = read_plugins(project)
    for plugin in plugins.values():
        output = _output_path(plugin, len(plugins))
        try:
            outcome = build_plugin(project, plugin, find_installation(), on_start)
            if output and outcome.path:
                outcome = dataclasses.replace(outcome, path=_deliver(outcome.path, output))
        except Unavailable as reason:
            outcome = Outcome(plugin.name, PLATFORM, PLATFORM, "skipped", str(reason))
        except Error as error:
            outcome = Outcome(plugin.name, PLATFORM, PLATFORM, "failed", str(error))
            if output:  # Or a later step could take the last build's library for this one's.
                with contextlib.suppress(OSError):
                    output.unlink()
        yield outcome


def build_plugin(
    project: Project, plugin: Plugin, installation: Installation, on_start: Callable[[str], None]
) -> Outcome:
    """Raises Unavailable only if this MindSpore is outside the plugin's versions."""
    check_version(plugin, installation)
    if project.home is None:
        raise Error(f"{project.package} is installed, so its plugins cannot be built")
    request = PluginRequest(plugin, project.home, installation)
    try:
        outcome = Builder(on_start, _JOB_MEMORY_BYTES).for_device(request, None)
    except Unavailable as absence:
        raise BuildError(f"cannot build the plugin {plugin.name}", found=str(absence)) from None
    return dataclasses.replace(outcome, platform=PLATFORM)


def check_version(plugin: Plugin, installation: Installation) -> None:
    with contextlib.suppress(InvalidVersion):
        if installation.version in SpecifierSet(plugin.mindspore, prereleases=True):
            return
    raise Unavailable(
        f"the plugin {plugin.name} is for MindSpore {plugin.mindspore}, "
        f"and this is {installation.version}"
    )


def _output_path(plugin: Plugin, plugin_count: int) -> Path | None:
    if not (setting := os.environ.get("MS_SO_OUTPUT", "").strip()):
        return None
    path = Path(os.path.expanduser(setting)).absolute()
    if path.suffix != ".so":
        return path / f"lib{plugin.name}.so"
    if plugin_count > 1:
        raise Error(
            f"MS_SO_OUTPUT names one file, and the project has {plugin_count} plugins",
            fix="name a folder",
        )
    return path


def _deliver(library: Path, output: Path) -> Path:
    try:
        return replace_file(output, library.read_bytes())
    except OSError as error:
        raise BuildError("cannot write to MS_SO_OUTPUT", found=str(error)) from None
