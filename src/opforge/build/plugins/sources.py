"""Builds a plugin from plain source files."""

import os
import shutil
from pathlib import Path

from opforge.build.plugins.workshop import LINK_FLAGS, MINDSPORE, OPTIMISATION, PROJECT, Workshop
from opforge.platforms.process import in_parallel


def build_sources(shop: Workshop) -> Path:
    ccache = shutil.which("ccache")
    flags = [
        *("-std=c++17", OPTIMISATION, "-fPIC"),
        *(f"-D{definition}" for definition in shop.installation.definitions()),
        *(f"-I{folder}" for folder in shop.own_include),
        *(f"-isystem{folder}" for folder in shop.system_include),
        *shop.plugin.flags,
    ]

    def compile_one(numbered: tuple[int, str]) -> str:
        number, source = numbered
        outputs = ("-MD", "-MF", f"{number}.d", "-o", f"{number}.o")
        command = [*shop.compiler, *flags, "-c", os.path.join(PROJECT, source), *outputs]
        shop.run([ccache, *command] if ccache else command)
        return outputs[-1]

    objects = in_parallel(compile_one, enumerate(shop.plugin.source_files(shop.home)), shop.jobs)
    libraries = [f"-L{MINDSPORE}/lib", *(f"-l{name}" for name in shop.libraries)]
    link = [*shop.compiler, "-shared", *LINK_FLAGS, *objects, *libraries, "-o", "plugin.so"]
    shop.witness.linked(shop.run(link))
    shop.witness.flags([*flags, *libraries])
    for depfile in shop.folder.glob("*.d"):
        shop.witness.compiled(depfile)
    return shop.folder / "plugin.so"
