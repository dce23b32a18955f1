"""Builds plugins through the cache, and tells built, skipped and failed apart."""

import contextlib
import dataclasses
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from packaging.version import InvalidVersion

from opforge import platforms
from opforge.binaries.elf import Elf
from opforge.build.builder import Outcome, Status
from opforge.build.cache import Shelf, Slot, Variant, key_of
from opforge.build.compile import explained
from opforge.build.plugins import cmake
from opforge.build.plugins.installation import Installation, find_installation
from opforge.build.plugins.settings import Plugin, read_plugins
from opforge.build.plugins.sources import build_sources
from opforge.build.plugins.workshop import Workshop
from opforge.build.recipe import Compiler, compiler_variables
from opforge.build.scratch import StepFailed
from opforge.digests import file_digest
from opforge.errors import BuildError, Error, Unavailable
from opforge.platforms import process
from opforge.project.model import Project

PLATFORM = "mindspore"
"""What a plugin has in place of a platform, among a build's targets."""
_CMAKE_VARIABLES = (
    *("CXXFLAGS", "CFLAGS", "LDFLAGS", "CC", "PKG_CONFIG_PATH", "CMAKE_TOOLCHAIN_FILE"),
    *("CMAKE_PREFIX_PATH", "CMAKE_INCLUDE_PATH", "CMAKE_LIBRARY_PATH"),
)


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
    may_compile, started = process.may_compile(), time.monotonic()
    shelf = _shelf(plugin, home, installation)
    variant = Variant((), compiler_variables(*_CMAKE_VARIABLES if plugin.cmake else ()))

    def outcome(library: Path, built: bool = False) -> Outcome:
        status: Status = "built" if built else "cached"
        return Outcome(plugin.name, PLATFORM, status, None, library, (), time.monotonic() - started)

    def forbidden(found: str) -> Error:
        command = shlex.join(["opforge", "build", str(home), "--platform", PLATFORM])
        return process.forbidden(f"the plugin {plugin.name}", command, found)

    host = platforms.get("cpu")
    try:
        compiler = Compiler(host, host.toolchain())
        tools = [*compiler.toolchain.compiler, plugin.cmake and cmake.find_cmake()]
    except Error as absence:
        for entry in shelf.entries(variant.variables):
            if not entry.fault(has_compiler=False):
                return outcome(entry.library)
        if not may_compile:
            raise forbidden(str(absence)) from None
        raise BuildError(f"cannot build the plugin {plugin.name}", found=str(absence)) from None

    slot = shelf.slot(key_of(tools, variant.variables, os.environ.get("MS_PLUGIN_BUILD_DIR")))
    if library := slot.library():
        return outcome(library)
    if not may_compile:
        stale = slot.entry()
        raise forbidden((stale and stale.fault()) or "")

    def build(again: bool = False) -> Path:
        """If an input changes meanwhile, it is built once more."""
        with _build_folder(plugin, slot) as folder:
            shop = Workshop(plugin, home, installation, compiler, folder)
            made = _compile(shop, slot)
            read = shop.witness.inputs(outputs_allowed=again)
            if read or again:
                return slot.publish(made, variant, read, links={})
        return build(again=True)

    on_start(plugin.name)
    return outcome(*slot.fill(build))


def check_version(plugin: Plugin, installation: Installation) -> None:
    with contextlib.suppress(InvalidVersion):
        if installation.version in plugin.versions:
            return
    raise Unavailable(
        f"the plugin {plugin.name} is for MindSpore {plugin.versions}, "
        f"and this is {installation.version}"
    )


def _shelf(plugin: Plugin, home: Path, installation: Installation) -> Shelf:
    if plugin.cmake is None:
        sources = plugin.source_files(home)
    else:
        sources = [plugin.cmake, *cmake.project_files(plugin, home)]
    own_code = map(file_digest, sorted(Path(__file__).parent.glob("*.py")))  # It holds the flags.
    settings = (home, sources, plugin.flags, plugin.include, installation.root, installation.abi)
    return Shelf(plugin.name, PLATFORM, key_of(*own_code, *settings))


@contextlib.contextmanager
def _build_folder(plugin: Plugin, slot: Slot) -> Iterator[Path]:
    """Empty. One under MS_PLUGIN_BUILD_DIR is kept, and nothing else there is touched."""
    if not (setting := os.environ.get("MS_PLUGIN_BUILD_DIR", "").strip()):
        with tempfile.TemporaryDirectory(prefix="opforge-plugin-") as temporary:
            yield Path(temporary).resolve()
        return
    folder = Path(os.path.expanduser(setting)).resolve() / f"{plugin.name}-{key_of(slot.path)}"
    try:
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
    except OSError as error:
        raise BuildError("cannot build in MS_PLUGIN_BUILD_DIR", found=str(error)) from None
    yield folder


def _compile(shop: Workshop, slot: Slot) -> Path:
    try:
        library = (build_sources if shop.plugin.cmake is None else cmake.build_cmake)(shop)
        if "CreatePlugin" not in Elf(library).symbols.exported:
            raise StepFailed("error: no source has EXPORT_CUSTOM_PASS_PLUGIN(...)")
    except StepFailed as failure:
        subject = f"the plugin {shop.plugin.name} for MindSpore {shop.installation.version}"
        raise explained(failure, subject, shop, slot) from None
    shop.save_log(slot.log)
    return library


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
    partial = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(library, partial)
        return partial.replace(output)  # A running program may have the old one mapped.
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise BuildError("cannot write to MS_SO_OUTPUT", found=str(error)) from None
