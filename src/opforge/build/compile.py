"""Carries out one recipe."""

import re
import shutil
import tempfile
from pathlib import Path

from opforge.build.cache import Slot, Variant, unusable_cache
from opforge.build.recipe import DEPFILE, LIBRARY, Recipe
from opforge.build.scratch import Scratch, StepFailed
from opforge.build.witness import Witness
from opforge.errors import BuildError

_PLAIN_PATH = re.compile(r"[\w@%+=./-]+", re.ASCII)
_NO_SPACE = re.compile("No space left on device|Disk quota exceeded|File size limit exceeded")


def compile_into(slot: Slot, recipe: Recipe, again: bool = False) -> Path:
    """Build the library and keep it in the slot, whose lock the caller holds.

    If an input changes meanwhile, it is built once more.
    """
    parents = (str(slot.path), tempfile.gettempdir(), "/tmp")
    parent = next(filter(_PLAIN_PATH.fullmatch, parents))
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=parent) as folder:
        scratch = Scratch(Path(folder), {**recipe.include_links, **recipe.library_links})
        scratch.variables["TMPDIR"] = folder
        witness = Witness(scratch, recipe.compiler, recipe.request.own_folders)
        try:
            library = _build(scratch, witness, recipe)
        except StepFailed as failure:
            raise explained(
                failure, f"{recipe.name} for {recipe.platform.name}", scratch, slot
            ) from None
        scratch.save_log(slot.log)
        read = witness.inputs(outputs_allowed=again)
        if read or again:
            variant = Variant(recipe.archs, recipe.request.variables)
            return slot.publish(library, variant, read, recipe.library_links)
    return compile_into(slot, recipe, again=True)


def explained(failure: StepFailed, subject: str, scratch: Scratch, slot: Slot) -> BuildError:
    """The error for a failed step. Saves the log that it names."""
    if no_space := _NO_SPACE.search(str(failure)):
        return unusable_cache(f"the compiler says: {no_space[0]}", full=True)
    from opforge.explain.summary import summarize_failure  # Only a failure pays for it.

    scratch.save_log(slot.log)
    return BuildError(
        f"cannot build {subject}",
        found=summarize_failure(str(failure)),
        fix=f"correct that and build again; the whole log is {slot.log}",
    )


def _build(scratch: Scratch, witness: Witness, recipe: Recipe) -> Path:
    for name, text in recipe.files.items():
        (scratch.folder / name).write_text(text, encoding="utf-8")
    witness.before_compiling(recipe.request.options.flags)
    witness.flags([*recipe.compile[1:], *recipe.link[1:]])
    ccache = shutil.which("ccache")
    scratch.run([ccache, *recipe.compile] if ccache else recipe.compile)
    witness.linked(scratch.run(recipe.link))

    depfile, library = scratch.folder / DEPFILE, scratch.folder / LIBRARY
    if not depfile.exists() or not library.exists():
        raise StepFailed(f"{recipe.compile[0]} succeeded but wrote no output")
    if b"opforge_kernel\0" not in library.read_bytes():
        problem = "error: it defines no opforge_kernel; end it with OPFORGE_KERNEL(...)"
        raise StepFailed(f"{recipe.source}: {problem}")
    witness.compiled(depfile)
    return library
