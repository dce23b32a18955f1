"""Builds plugins through the cache, and tells built, skipped and failed apart."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from packaging.version import InvalidVersion

from opforge import platforms
from opforge.build import inputs
from opforge.build.builder import Outcome, Status
from opforge.build.cache import Slot
from opforge.build.plugins import cmake
from opforge.build.plugins.installation import Installation, find_installation
from opforge.build.plugins.settings import Plugin, read_plugins
from opforge.build.plugins.sources import build_sources
from opforge.build.plugins.workshop import StepFailed, Workshop
from opforge.build.project import Project
from opforge.build.recipe import Compiler
from opforge.diagnose.abi.elf import Elf
from opforge.diagnose.summary import summarize_failure
from opforge.errors import BuildError, Error, Unavailable

PLATFORM = "mindspore"
"""What a plugin has in place of a platform, among a build's targets."""


def build_plugins(
    project: Project, on_start: Callable[[str], None] = lambda name: None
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
            outcome = Outcome(plugin.name, PLATFORM, "skipped", str(reason))
        except Error as error:
            outcome = Outcome(plugin.name, PLATFORM, "failed", str(error))
            if output:  # Or a later step could take the last build's library for this one's.
                with contextlib.suppress(OSError):
                    output.unlink()
        yield outcome


def build_plugin(
    project: Project, plugin: Plugin, installation: Installation, on_start: Callable[[str], None]
) -> Outcome:
    """Raises Unavailable only if this MindSpore is outside the plugin's versions."""
    check_version(plugin, installation)
    if (home := project.home) is None:
        raise Error(f"{project.package} is installed, so its plugins cannot be built")
    host = platforms.get("cpu")
    try:
        compiler = Compiler(host, host.toolchain())
    except Unavailable as reason:
        raise BuildError(f"cannot build the plugin {plugin.name}", found=str(reason)) from None

    slot = _slot(plugin, home, installation, compiler)
    status: Status = "cached"
    started = time.monotonic()
    if (library := slot.library()) is None:
        on_start(plugin.name)
        with slot.locked():
            if (library := slot.library()) is None:
                with _build_folder(slot) as folder:
                    shop = Workshop(plugin, home, installation, compiler.toolchain.compiler, folder)
                    library, status = _compile(shop, slot), "built"
    return Outcome(plugin.name, PLATFORM, status, None, library, (), time.monotonic() - started)


def check_version(plugin: Plugin, installation: Installation) -> None:
    with contextlib.suppress(InvalidVersion):
        if installation.version in plugin.versions:
            return
    raise Unavailable(
        f"the plugin {plugin.name} is for MindSpore {plugin.versions}, "
        f"and this is {installation.version}"
    )


def _slot(plugin: Plugin, home: Path, installation: Installation, compiler: Compiler) -> Slot:
    if plugin.cmake is None:
        sources = plugin.source_files(home)
    else:
        sources = [cmake.find_cmake(), plugin.cmake, *cmake.project_files(plugin, home)]
    own_code = map(inputs.digest, sorted(Path(__file__).parent.glob("*.py")))  # It holds the flags.
    described = [
        *(*own_code, home, sources, plugin.flags, plugin.include),
        *(installation.root, installation.abi, compiler.toolchain.compiler, compiler.identity),
        *(os.environ.get(name) for name in ("CXXFLAGS", "LDFLAGS", "MS_PLUGIN_BUILD_DIR")),
    ]
    key = hashlib.sha256(json.dumps(described, default=str).encode()).hexdigest()[:20]
    return Slot(plugin.name, compiler.platform.name, key, library_links={})


@contextlib.contextmanager
def _build_folder(slot: Slot) -> Iterator[Path]:
    """Empty. One under MS_PLUGIN_BUILD_DIR is kept, and nothing else there is touched."""
    if not (setting := os.environ.get("MS_PLUGIN_BUILD_DIR", "").strip()):
        with tempfile.TemporaryDirectory(prefix="opforge-plugin-") as temporary:
            yield Path(temporary).resolve()
        return
    folder = Path(setting).expanduser().resolve() / slot.path.name
    try:
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
    except OSError as error:
        raise BuildError("cannot build in MS_PLUGIN_BUILD_DIR", found=str(error)) from None
    yield folder


def _compile(shop: Workshop, slot: Slot) -> Path:
    clock = shop.folder / "clock"
    clock.touch()
    started_ns = clock.stat().st_ctime_ns
    try:
        library, read = (build_sources if shop.plugin.cmake is None else cmake.build_cmake)(shop)
        if "CreatePlugin" not in Elf(library).symbols.exported:
            raise StepFailed("error: no source has EXPORT_CUSTOM_PASS_PLUGIN(...)")
    except StepFailed as failure:
        raise BuildError(
            f"cannot build the plugin {shop.plugin.name} for MindSpore {shop.installation.version}",
            found=summarize_failure(str(failure)),
            fix=f"correct that and build again; the whole log is {slot.log}",
        ) from None
    finally:
        slot.log.write_text("".join(shop.log), errors="surrogateescape")
    read.update(map(str, shop.installation.libraries))
    stamps = {path: inputs.stamp(path) for path in sorted(read)}
    clock.touch()
    edited = inputs.changed_between(stamps.values(), started_ns, clock.stat().st_ctime_ns)
    return slot.publish(library, None if edited else stamps)


def _output_path(plugin: Plugin, plugin_count: int) -> Path | None:
    if not (setting := os.environ.get("MS_SO_OUTPUT", "").strip()):
        return None
    path = Path(setting).expanduser().absolute()
    if path.suffix != ".so":
        return path / f"lib{plugin.name}.so"
    if plugin_count > 1:
        raise Error(
            f"MS_SO_OUTPUT names one file, and the project has {plugin_count} plugins",
            fix="name a folder",
        )
    return path


def _deliver(library: Path, output: Path) -> Path:
    partial = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(library, partial)
        return partial.replace(output)  # A running program may have the old one mapped.
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise BuildError("cannot write to MS_SO_OUTPUT", found=str(error)) from None
