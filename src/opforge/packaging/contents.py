"""Builds what a wheel holds besides the package's own files."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from opforge import deps, platforms
from opforge.build.builder import Outcome
from opforge.build.modes import Mode
from opforge.build.project import build_project, find_targets
from opforge.errors import BuildError, Error
from opforge.packaging.stubs import STUB, write_stub
from opforge.packaging.tags import read_linkage
from opforge.packaging.targets import Targets
from opforge.platforms import Platform
from opforge.progress import say
from opforge.project.manifest import FOLDER, MANIFEST, Library, Manifest, Skip, digest
from opforge.project.model import Project
from opforge.runtime.kernel import ABI_VERSION
from opforge.version import __version__

_READ_BY_BUILDS = re.compile(
    r".*\.(h|hh|hpp|hxx|cuh|inc|inl|[it]pp|cc|cpp|cxx|cu)|lib.*\.(a|so[.\d]*)"
)
_ABSOLUTE_PATH = re.compile(r"(?<![\w./:])/[^\s,;'\")]+")


def report(outcome: Outcome) -> None:
    if outcome.warnings:
        say(f"the compiler says:\n{outcome.warnings}")
    if outcome.path:
        say(f"{outcome.status} {outcome}")


def stage(project: Project, targets: Targets, package: Path) -> list[Path]:
    """write_into, for a build back end: it reports as it goes, and any failure raises."""
    outcomes = write_into(project, targets, package, report)
    for name, reason in dict.fromkeys(
        (each.platform, each.reason) for each in outcomes if each.status == "skipped"
    ):
        say(f"skipped {name}: {reason}")
    if failed := [each for each in outcomes if each.status == "failed"]:
        which = ", ".join(dict.fromkeys(each.platform for each in failed))
        reasons = dict.fromkeys(str(each.reason) for each in failed)
        raise BuildError("\n".join([f"no wheel was made, because {which} failed", *reasons]))
    stub = write_stub(project, package) if project.home and (project.root / STUB).exists() else []
    return sorted([*stub, *filter(Path.is_file, (package / FOLDER).rglob("*"))])


def write_into(
    project: Project,
    targets: Targets,
    package: Path,
    on_finish: Callable[[Outcome], None],
    operators: Sequence[str] = (),
    mode: Mode = "release",
) -> list[Outcome]:
    """Put libraries, plugins and the manifest in a package's folder, in place of any earlier ones.

    Libraries come only from the builder, which checks them against their sources' contents. If one
    fails, the folder is left with none, so that nothing stale can be packed.
    """
    try:
        if (package / FOLDER).exists():
            shutil.rmtree(package / FOLDER)
        package.mkdir(parents=True, exist_ok=True)
        for folder in project.operators.values():
            folder.contract  # noqa: B018 (a broken op.py stops the build even if it has no kernel)
        required = [*targets.platforms, *project.settings.require]
        names = required if targets.platforms else []
        outcomes = build_project(
            project, names, targets.archs, operators, on_finish=on_finish, exact=True, mode=mode
        )
        if any(each.status == "failed" for each in outcomes):
            return outcomes
        for name in required:
            _check_present(project, name, [each for each in outcomes if each.platform == name])
        with tempfile.TemporaryDirectory(prefix=".opforge-", dir=package) as staging:
            _fill(project, outcomes, Path(staging))
            Path(staging, FOLDER).rename(package / FOLDER)
    except OSError as error:
        raise Error(f"cannot write {package / FOLDER}", found=str(error)) from None
    return [replace(each, path=each.path and package / _place(each)) for each in outcomes]


def kernel_sources(project: Project) -> Iterator[Path]:
    """Of every platform."""
    for folder, platform, kernel, _ in find_targets(project):
        yield from folder.sources(platform, kernel)


def operator_modules(project: Project) -> set[Path]:
    """The Python files of the operators' folders, and of the folders that group them.

    Those have no __init__.py, so another back end's list of packages usually lacks them.
    """
    folders = {each.path for each in project.operators.values()}
    above = {each for path in folders for each in path.parents if project.root in each.parents}
    folders.update(each for each in above if not (each / "__init__.py").exists())
    return {path for each in folders for path in each.rglob("*.py") if path.is_file()}


def build_inputs(project: Project) -> list[Path]:
    """What an sdist needs: the operators' files, and the project's headers and libraries."""
    files = {*kernel_sources(project), *operator_modules(project), *project.root.glob(STUB)}
    files.update(path for each in project.operators.values() for path in each.path.iterdir())
    folders = {project.root, *(path.parent for path in files)}
    for folder, platform, kernel, _ in find_targets(project):
        options = folder.options(platform, kernel)
        folders.update(options.include, options.library_dirs)
    for each in filter(project.owns, folders):
        files.update(path for path in each.rglob("*") if _READ_BY_BUILDS.fullmatch(path.name))
    wanted = (path for path in files if path.is_file() and FOLDER not in path.parts)
    return sorted(filter(project.owns, wanted))


def _check_present(project: Project, platform: str, outcomes: Sequence[Outcome]) -> None:
    if not outcomes:
        raise Error(
            f"{platform} is required, and {project.package} has no kernel for it",
            needs=f"{' or '.join(platforms.get(platform).sources)} in an operator's folder",
            fix="add one, or take the platform out of -C platforms and [tool.opforge] require",
        )
    if not any(each.path for each in outcomes):
        reasons = "\n".join(dict.fromkeys(str(each.reason) for each in outcomes))
        raise Error(f"{platform} is required, and none of its kernels was built", found=reasons)


def _fill(project: Project, outcomes: Sequence[Outcome], staging: Path) -> None:
    # The first release reads only the first entry of each operator and platform.
    built = sorted((each for each in outcomes if each.path), key=lambda e: e.target != e.platform)
    manifest = Manifest(
        opforge=__version__,
        libraries=tuple(_pack(project, each, staging) for each in built),
        skipped=tuple(_skips(project, outcomes)),
        settings={name: table for name, table in project.settings.sections.items() if table},
        operators=tuple(project.operators),
    )
    if project.settings.sections.get("plugins"):
        from opforge.frameworks.mindspore.passes.packed import pack_plugins

        for path, file in pack_plugins(project).items():
            _copy(file, staging / path)
    (staging / FOLDER).mkdir(exist_ok=True)
    (staging / MANIFEST).write_text(manifest.text())


def _skips(project: Project, outcomes: Sequence[Outcome]) -> Iterator[Skip]:
    """Each kernel that has a source and no library. This machine's paths stay out of the wheel."""
    tried = {(each.name, each.target): each for each in outcomes}
    for folder, platform, kernel, _ in find_targets(project):
        outcome = tried.get((folder.name, kernel))
        if outcome is None or outcome.path is None:
            reason = str(outcome.reason) if outcome else "it was not among the chosen platforms"
            if not outcome and any(each.platform == platform.name for each in outcomes):
                reason = "it was not among the chosen operators"
            further = "" if kernel == platform.name else kernel
            yield Skip(folder.name, platform.name, _ABSOLUTE_PATH.sub("...", reason), further)


def _place(outcome: Outcome) -> str:
    further = "" if outcome.target == outcome.platform else f".{outcome.target}"
    return f"{FOLDER}/{outcome.platform}/{outcome.name}{further}.so"


def _pack(project: Project, outcome: Outcome, staging: Path) -> Library:
    assert outcome.path is not None
    platform = platforms.get(outcome.platform)
    options = project.operators[outcome.name].options(platform, outcome.target)
    own_folders = [folder for folder in options.library_dirs if project.owns(folder)]
    own, foreign = _linked(outcome.path, own_folders)

    folder, path = f"{FOLDER}/{platform.name}", _place(outcome)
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
        needs=deps.linked(options.needs, project.settings.sections.get("deps", {})),
        bundled={place: digest(staging / place) for place in bundled},
        kernel="" if outcome.target == platform.name else outcome.target,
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
