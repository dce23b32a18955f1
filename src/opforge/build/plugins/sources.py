"""Builds a plugin from plain source files."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opforge.build.plugins.workshop import LINK_FLAGS, MINDSPORE, OPTIMISATION, PROJECT, Workshop


def build_sources(shop: Workshop) -> tuple[Path, set[str]]:
    """The library, and the files that went into it."""
    ccache = shutil.which("ccache")
    flags = [
        *("-std=c++17", OPTIMISATION, "-fPIC"),
        *(f"-D{definition}" for definition in shop.installation.definitions()),
        *(f"-I{folder}" for folder in shop.own_include),
        *(f"-isystem{folder}" for folder in shop.system_include),
        *shop.plugin.flags,
    ]

    def compile_one(number: int, source: str) -> str:
        outputs = ("-MD", "-MF", f"{number}.d", "-o", f"{number}.o")
        command = [*shop.compiler, *flags, "-c", os.path.join(PROJECT, source), *outputs]
        shop.run([ccache, *command] if ccache else command)
        return outputs[-1]

    sources = shop.plugin.source_files(shop.home)
    with ThreadPoolExecutor(shop.jobs) as pool:
        objects = list(pool.map(compile_one, range(len(sources)), sources))
    libraries = [f"-L{MINDSPORE}/lib", *(f"-l{name}" for name in shop.libraries)]
    shop.run([*shop.compiler, "-shared", *LINK_FLAGS, *objects, *libraries, "-o", "plugin.so"])
    return shop.folder / "plugin.so", shop.prerequisites(shop.folder.glob("*.d"))
