"""Builds a plugin that is a CMake project. Its every target gets MindSpore's settings."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opforge.binaries.elf import Elf
from opforge.build.compile import Workspace
from opforge.build.scratch import StepFailed
from opforge.errors import Error, Unavailable
from opforge.frameworks.mindspore.passes.settings import Plugin

VARIABLES = (
    *("CXXFLAGS", "CFLAGS", "LDFLAGS", "CC", "PKG_CONFIG_PATH", "CMAKE_TOOLCHAIN_FILE"),
    *("CMAKE_PREFIX_PATH", "CMAKE_INCLUDE_PATH", "CMAKE_LIBRARY_PATH"),
)
_API = ".cmake/api/v1"


class Usage(NamedTuple):
    """What any build of a plugin must use. Folders start at the scratch folder."""

    definitions: Sequence[str]
    flags: Sequence[str]
    optimisation: str
    include: Sequence[str]
    system_include: Sequence[str]
    link_flags: Sequence[str]
    root: str
    """MindSpore's folder."""
    libraries: Sequence[str]


def find_cmake() -> str:
    """Where both exist, as on CentOS 7, `cmake` is version 2."""
    if path := shutil.which("cmake3") or shutil.which("cmake"):
        return path
    raise Unavailable("neither cmake nor cmake3 is on PATH; pip install cmake")


def project_files(plugin: Plugin, home: Path) -> list[str]:
    """The names of its sources. A new one changes what file(GLOB) finds."""
    folder = home / str(plugin.cmake)
    if not os.path.isfile(folder / "CMakeLists.txt"):
        raise Error(f"the plugin {plugin.name} names {folder}, which has no CMakeLists.txt")
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if "CMakeCache.txt" in files:  # Someone's build folder.
            folders.clear()
        names += [f"{parent}/{name}" for name in files if name.endswith((".c", ".cc", ".cpp"))]
    return sorted(names)


def build(source: str, usage: Usage, version: str, cxx: Sequence[str], work: Workspace) -> Path:
    cmake, build, root = find_cmake(), work.folder / "build", str(work.folder / usage.root)
    work.variables.update(CXX=shlex.join(cxx), CCACHE_BASEDIR=str(work.folder), MINDSPORE_ROOT=root)
    (build / _API / "query").mkdir(parents=True)
    for query in ("codemodel-v2", "cmakeFiles-v1"):
        (build / _API / "query" / query).touch()
    (work.folder / "mindspore.cmake").write_text(_preamble(usage, work.folder))

    variables = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_FLAGS_RELEASE": usage.optimisation,
        "CMAKE_CXX_STANDARD": "17",
        "CMAKE_POSITION_INDEPENDENT_CODE": "ON",
        "CMAKE_SKIP_RPATH": "ON",
        "CMAKE_CXX_COMPILER_LAUNCHER": shutil.which("ccache") or "",
        "CMAKE_PROJECT_INCLUDE": work.folder / "mindspore.cmake",
        "MINDSPORE_ROOT": root,
        "MINDSPORE_VERSION": version,
    }
    generator, native = "Unix Makefiles", []
    if shutil.which("ninja"):
        generator, native = "Ninja", ["--", "-d", "keepdepfile"]
    settings = (f"-D{name}={value}" for name, value in variables.items())
    work.run([cmake, "-S", str(work.folder / source), "-B", str(build), "-G", generator, *settings])
    output = work.run([cmake, "--build", str(build), "--parallel", str(work.jobs), *native])

    work.tracker.linked(output)
    work.tracker.configured(
        os.path.join(reply["paths"]["source"], each["path"])
        for reply in _replies(build, "cmakeFiles")
        for each in reply["inputs"]
    )
    for target in _replies(build, "target"):
        work.tracker.flags(_flags(target))
    for depfile in build.rglob("*.o.d"):
        work.tracker.compiled(depfile)
    return _plugin_library(build)


def _flags(target: Any) -> Iterator[str]:
    """What CMake's file API says that a target is compiled and linked with."""
    fragments = list(target.get("link", {}).get("commandFragments", []))
    for group in target.get("compileGroups", []):
        fragments += group.get("compileCommandFragments", [])
        yield from (f"-I{folder['path']}" for folder in group.get("includes", []))
    for each in fragments:
        yield from shlex.split(each["fragment"])


def _preamble(usage: Usage, scratch: Path) -> str:
    """What CMake runs after the project() line."""

    def folders(names: Iterable[str]) -> list[str]:
        return [str(scratch / name) for name in names]

    commands = {
        "add_compile_definitions(": usage.definitions,
        "add_compile_options(": [f"-ffile-prefix-map={scratch}=.", *usage.flags],
        "include_directories(BEFORE ": folders(usage.include),
        "include_directories(SYSTEM ": folders(usage.system_include),
        "add_link_options(": usage.link_flags,
        "link_directories(": folders([f"{usage.root}/lib"]),
        "link_libraries(": usage.libraries,
    }
    lines = (f"{start}{' '.join(map(_quoted, words))})" for start, words in commands.items())
    return "\n".join(["include_guard(GLOBAL)", *lines, ""])


def _quoted(word: str) -> str:
    return '"' + re.sub(r'([\\"$;])', r"\\\1", word) + '"'


def _replies(build: Path, kind: str) -> list[Any]:
    return [json.loads(path.read_bytes()) for path in (build / _API / "reply").glob(f"{kind}-*")]


def _plugin_library(build: Path) -> Path:
    libraries: list[Path] = [
        build / target["artifacts"][0]["path"]
        for target in _replies(build, "target")
        if target["type"] in ("SHARED_LIBRARY", "MODULE_LIBRARY")
    ]
    plugins = [p for p in libraries if p.is_file() and "CreatePlugin" in Elf(p).symbols.exported]
    if len(plugins) != 1:
        raise StepFailed(
            "error: the CMake project must make one shared library with "
            f"EXPORT_CUSTOM_PASS_PLUGIN, and it makes {len(plugins)}"
        )
    return plugins[0]
