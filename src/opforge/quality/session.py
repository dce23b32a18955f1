"""Carries out a request to verify a project, from the task that it has reached."""

import faulthandler
from collections.abc import Iterator

from opforge.errors import Error
from opforge.project.model import open_project
from opforge.quality.cases import open_device
from opforge.quality.results import Request, Result, Watcher
from opforge.quality.subject import Subject, subjects
from opforge.quality.verify import expect, verify
from opforge.runtime.settings import check_choice, check_environment


def carry_out(request: Request, watch: Watcher) -> Iterator[list[Result]]:
    """The results of each task: first the expectations, then the operators."""
    faulthandler.enable(2)
    project = open_project(request.project)
    names = [*request.operators, *(name for name, _ in request.expectations)]
    chosen = subjects(project, names, open_device(request.device))
    if not chosen:
        raise Error(f"{project.root} has no operator", needs="a folder with an op.py")
    check_environment()
    by_name = {subject.operator.name: subject for subject in chosen}
    tasks: list[tuple[Subject, str | None]] = [
        (by_name[project.operator(name).name], check_choice(impl, "--expect"))
        for name, impl in request.expectations
    ]
    tasks += [(subject, None) for subject in chosen]
    crashed = list(request.crashed)
    for subject, expected in tasks[request.finished :]:
        if expected is None:
            yield verify(subject, watch, crashed)
        else:
            yield crashed or [expect(subject, expected, watch)]
        crashed = []
