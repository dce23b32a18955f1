"""Carries out one recipe."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from opforge.build import inputs
from opforge.build.cache import Slot, unusable_cache
from opforge.build.recipe import DEPFILE, LIBRARY, Recipe
from opforge.diagnose.summary import summarize_failure
from opforge.errors import BuildError

_PLAIN_PATH = re.compile(r"[\w@%+=./-]+", re.ASCII)
_NO_SPACE = re.compile("No space left on device|Disk quota exceeded|File size limit exceeded")


def compile_into(slot: Slot, recipe: Recipe) -> Path:
    """Build the library and keep it in the slot, whose lock the caller holds."""
    library, settled = _attempt(slot, recipe)
    return library if settled else _attempt(slot, recipe)[0]


def _attempt(slot: Slot, recipe: Recipe) -> tuple[Path, bool]:
    """The library, and whether its sources stayed the same while it was being built."""
    parents = (str(slot.path), tempfile.gettempdir(), "/tmp")
    parent = next(filter(_PLAIN_PATH.fullmatch, parents))
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=parent) as folder:
        scratch = Path(folder)
        for name, target in {**recipe.include_links, **recipe.library_links}.items():
            (scratch / name).symlink_to(target)
        for name, text in recipe.files.items():
            (scratch / name).write_text(text)
        started_ns = (scratch / "op.h").stat().st_ctime_ns

        log = ""
        for command, cached in ((recipe.compile, True), (recipe.link, False)):
            status, output = _run(command, scratch, cached)
            output = _with_real_paths(output, recipe)
            log += f"$ {shlex.join(command)}\n{output}"
            if status != 0:
                raise _failure(
                    slot, recipe, log, output or f"{command[0]} ended with status {status}"
                )
        slot.log.write_text(log, errors="surrogateescape")

        depfile = scratch / DEPFILE
        if not depfile.exists() or not (scratch / LIBRARY).exists():
            raise _failure(slot, recipe, log, f"{recipe.compile[0]} succeeded but wrote no output")
        if b"opforge_kernel\0" not in (scratch / LIBRARY).read_bytes():
            problem = "error: it defines no opforge_kernel; end it with OPFORGE_KERNEL(...)"
            raise _failure(slot, recipe, log, f"{recipe.source}: {problem}")
        read = inputs.read_depfile(os.fsdecode(depfile.read_bytes()))
        paths = inputs.real_inputs(read, recipe.include_links) | set(map(str, recipe.linked_files))
        stamps = {path: inputs.stamp(path) for path in sorted(paths)}
        depfile.touch()
        settled = not inputs.changed_between(
            stamps.values(), started_ns, depfile.stat().st_ctime_ns
        )
        return slot.publish(scratch / LIBRARY, stamps if settled else None), settled


def _run(command: Sequence[str], scratch: Path, cached: bool) -> tuple[int, str]:
    ccache = shutil.which("ccache") if cached else None
    try:
        done = subprocess.run(
            [ccache, *command] if ccache else command,
            cwd=scratch,
            # ccache's direct mode would miss a new header that shadows an old one.
            env={**os.environ, "TMPDIR": str(scratch), "LC_ALL": "C", "CCACHE_NODIRECT": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        return 1, f"error: cannot run {command[0]}: {error.strerror}"
    output = os.fsdecode(done.stdout)
    if ccache and done.returncode != 0 and output.startswith("ccache: error"):
        return _run(command, scratch, cached=False)  # Its own cache is unusable; ours may be fine.
    return done.returncode, output


def _with_real_paths(output: str, recipe: Recipe) -> str:
    links = {**recipe.include_links, **recipe.library_links}
    pattern = rf"(?<![\w/.])(?:\./)?({'|'.join(links)})(?=/)"
    return re.sub(pattern, lambda match: str(links[match[1]]), output)


def _failure(slot: Slot, recipe: Recipe, log: str, output: str) -> BuildError:
    if no_space := _NO_SPACE.search(output):
        return unusable_cache(f"the compiler says: {no_space[0]}", full=True)
    slot.log.write_text(log, errors="surrogateescape")
    return BuildError(
        f"cannot build {recipe.name} for {recipe.platform.name}",
        found=summarize_failure(output),
        fix=f"correct that and build again; the whole log is {slot.log}",
    )
