"""Builds what a wheel holds besides the package's own files."""

import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from opforge import platforms
from opforge.build.builder import Builder, Outcome
from opforge.errors import BuildError, Error
from opforge.packaging.tags import read_linkage
from opforge.packaging.targets import Targets
from opforge.platforms import Platform
from opforge.project.manifest import FOLDER, MANIFEST, Library, Manifest, Skip, digest
from opforge.project.model import Project
from opforge.runtime.kernel import ABI_VERSION
from opforge.version import __version__

_ABSOLUTE_PATH = re.compile(r"(?<![\w./:])/[^\s,;'\")]+")


def stage(project: Project, targets: Targets, staging: Path) -> list[Path]:
    """Fill an empty folder with libraries, plugins and the manifest, laid out as in the package.

    Libraries come only from the builder, which checks them against their sources' contents.
    """
    outcomes = _build(project, targets)
    manifest = Manifest(
        opforge=__version__,
        libraries=tuple(_pack(project, each, staging) for each in outcomes if each.path),
        skipped=tuple(_skips(project, outcomes)),
        settings={name: table for name, table in project.settings.sections.items() if table},
    )
    if project.settings.sections.get("plugins"):
        from opforge.build.plugins import pack_plugins

        for path, built in pack_plugins(project).items():
            _copy(built, staging / path)
    (staging / FOLDER).mkdir(parents=True, exist_ok=True)
    (staging / MANIFEST).write_text(manifest.text())
    return sorted(path for path in staging.rglob("*") if path.is_file())


def say(line: str) -> None:
    print(f"opforge: {line}", file=sys.stderr, flush=True)


def _build(project: Project, targets: Targets) -> list[Outcome]:
    for folder in project.operators.values():
        folder.contract  # noqa: B018 (a broken op.py stops the build even if it has no kernel)
    required = [*targets.platforms, *project.settings.require]
    names = required if targets.platforms else []
    outcomes = Builder().build_project(project, names, targets.archs, (), _report, exact=True)
    for name, reason in dict.fromkeys(
        (each.platform, each.reason) for each in outcomes if each.status == "skipped"
    ):
        say(f"skipped {name}: {reason}")
    if failed := [each for each in outcomes if each.status == "failed"]:
        which = ", ".join(dict.fromkeys(each.platform for each in failed))
        reasons = dict.fromkeys(str(each.reason) for each in failed)
        raise BuildError("\n".join([f"no wheel was made, because {which} failed", *reasons]))
    for name in required:
        if not any(each.platform == name for each in outcomes):
            raise Error(
                f"{name} is required, and {project.package} has no kernel for it",
                needs=f"{' or '.join(platforms.get(name).sources)} in an operator's folder",
                fix="add one, or take the platform out of -C platforms and [tool.opforge] require",
            )
    return outcomes


def _report(outcome: Outcome) -> None:
    if outcome.path:
        archs = f" ({', '.join(outcome.archs)})" if outcome.archs else ""
        say(f"{outcome.status} {outcome.name} for {outcome.platform}{archs}")


def _skips(project: Project, outcomes: Sequence[Outcome]) -> Iterator[Skip]:
    """Each kernel that has a source and no library. This machine's paths stay out of the wheel."""
    tried = {(each.name, each.platform): each for each in outcomes}
    for folder in project.operators.values():
        for platform in filter(folder.source, platforms.known().values()):
            outcome = tried.get((folder.name, platform.name))
            if outcome is None or outcome.path is None:
                reason = str(outcome.reason) if outcome else "it was not among the chosen platforms"
                yield Skip(folder.name, platform.name, _ABSOLUTE_PATH.sub("...", reason))


def _pack(project: Project, outcome: Outcome, staging: Path) -> Library:
    assert outcome.path is not None
    platform = platforms.get(outcome.platform)
    options = project.operators[outcome.name].options(platform)
    own_folders = [folder for folder in options.library_dirs if project.owns(folder)]
    own, foreign = _linked(outcome.path, own_folders)

    folder = f"{FOLDER}/{platform.name}"
    path = f"{folder}/{outcome.name}.so"
    bundled = {f"{folder}/{file.relative_to(outcome.path.parent)}": file for file in own}
    for place, file in {path: outcome.path, **bundled}.items():
        _copy(file, staging / place)
    return Library(
        operator=outcome.name,
        platform=platform.name,
        archs=outcome.archs,
        abi_version=ABI_VERSION,
        path=path,
        digest=digest(staging / path),
        toolkit=_toolkit(platform),
        links=tuple(foreign),
        needs=options.needs,
        bundled={place: digest(staging / place) for place in bundled},
    )


def _linked(library: Path, own_folders: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """The project's own shared libraries that this one loads, and the names of all others.

    Its run path names links beside it in the cache. The files are given through those links, which
    become folders in the wheel.
    """
    links = [link for link in sorted(library.parent.iterdir()) if link.resolve() in own_folders]
    files, foreign = [library], []
    for file in files:  # Grows as it is read.
        linkage = read_linkage(file)
        for name in linkage.links if linkage else ():
            if "/" in name:
                raise Error(
                    f"{file.name} links {name} by its path, which other machines will not have",
                    fix="name it with libraries and library-dirs in the build settings",
                )
            own = next((link / name for link in links if (link / name).is_file()), None)
            if own is None and name not in foreign:
                foreign.append(name)
            elif own is not None and own not in files:
                files.append(own)
    return files[1:], foreign


def _toolkit(platform: Platform) -> str:
    home = platform.home()
    return (platform.version(home) if home else None) or ""


def _copy(source: Path, target: Path) -> None:
    if target.exists() and digest(target) != digest(source):
        raise Error(f"two different libraries are both named {target.name}", fix="rename one")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
