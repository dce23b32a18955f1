"""Fetches a recipe's source and builds it into a scratch prefix."""

import re
from collections.abc import Mapping
from pathlib import Path

from opforge.deps.process import Steps
from opforge.deps.recipe import Recipe, expand, variables_in
from opforge.platforms.jobs import free_memory_bytes, job_count

_JOB_MEMORY_BYTES = 1 << 30


def current_commits(recipe: Recipe, steps: Steps, folder: Path) -> set[str]:
    """What the branch or tag names now. Empty for a commit, or if the source is out of reach."""
    names = (recipe.branch, f"{recipe.branch}^{{}}")
    status, output = steps.ask(["git", "ls-remote", "--", recipe.source, *names], folder)
    refs = {f"{kind}{name}" for kind in ("", "refs/heads/", "refs/tags/") for name in names}
    listed = re.findall(r"^(\w+)\t(.+)$", output, re.MULTILINE)
    return {commit for commit, ref in listed if ref in refs and status == 0}


def fetch(recipe: Recipe, steps: Steps, checkout: Path) -> str:
    """Gives the commit. Unlike a clone, a fetch takes a commit as well as a branch or a tag."""
    checkout.mkdir()
    steps.run(["git", "init", "-q"], checkout, quiet=True)
    # Submodules with relative URLs start from the origin's.
    steps.run(["git", "remote", "add", "--", "origin", recipe.source], checkout, quiet=True)
    fix = "check the network, --source, and that --custom-branch is a branch, tag or whole commit"
    for words in (
        ["fetch", "--progress", "--depth=1", "--", "origin", recipe.branch],
        ["checkout", "-q", "--detach", "FETCH_HEAD"],
    ):
        steps.run(["git", *words], checkout, fix, quiet=True)
    return steps.ask(["git", "rev-parse", "HEAD"], checkout)[1].split()[-1]


def build(
    recipe: Recipe, steps: Steps, checkout: Path, prefix: Path, variables: Mapping[str, str]
) -> None:
    subfolder = next((name for name in recipe.subfolder if (checkout / name).is_dir()), None)
    if subfolder is None:
        raise steps.failure(
            f"{recipe.branch} has no folder {' or '.join(recipe.subfolder)}",
            f"set subfolder under [tool.opforge.deps.{recipe.name}]",
        )
    folder = checkout / subfolder
    if (checkout / ".gitmodules").exists():
        steps.run(["git", "submodule", "update", "--init", "--recursive", "."], folder)

    jobs = job_count(_JOB_MEMORY_BYTES, free_memory_bytes())
    values = {**variables, "PREFIX": str(prefix), "JOBS": str(jobs)}
    first, *others = [expand(command, values) for command in recipe.build]
    if recipe.optional_flags:
        _, text = steps.ask([first[0], "--help"], folder)
        listed = set(re.findall(r"(?<![\w-])-[\w-]+", text))
        first += [flag for flag in recipe.optional_flags if flag.partition("=")[0] in listed]
    for command in (first, *others):
        steps.run(command, folder)


def unset_variables(recipe: Recipe, variables: Mapping[str, str]) -> list[str]:
    """Those that the build's commands use, and that have no value."""
    words = (word for command in recipe.build for word in command)
    used = {name for word in words for name in variables_in(word)}
    return sorted(used - {*variables, "PREFIX", "JOBS"})
