"""Checks operators' Triton kernels in Triton's interpreter, and prints the findings as JSON.

    TRITON_INTERPRET=1 python -m support.interpreter OPERATOR...

It is a program because Triton reads that variable when it is imported. The checks are verify's, on
fewer layouts and samples, since the interpreter is slow.
"""

import contextlib
import itertools
import json
import sys

import torch
from triton.runtime.interpreter import InterpretedFunction

from opforge.ops import triton_ascend
from opforge.quality.subject import subjects
from opforge.quality.trial import Declined, Trial
from opforge.runtime.implementations import Python
from support.library import LIBRARY, cases, size

MAX_ELEMENTS = 25_000
"""In a sample's arguments together."""
LAYOUTS = ("contiguous", "sliced")


def watch_files():
    """A set that gains the file of each @triton.jit function that runs."""
    files, rewrite = set(), InterpretedFunction.rewrite

    def noted(function):
        files.add(function.fn.__code__.co_filename)
        return rewrite(function)

    InterpretedFunction.rewrite = noted
    return files


def check(subject):
    """How many calls passed, and what was wrong with each of the others."""
    kernels = [each for each in subject.operator.implementations() if each.id.endswith("triton")]
    every = itertools.chain(*(cases(subject.operator.name, t) for t in subject.contract.dtypes))
    passed, problems = 0, []
    for case in (case for case in every if size(case) <= MAX_ELEMENTS):
        trial = Trial(subject, case, LAYOUTS)
        for triton, layout in itertools.product(kernels, LAYOUTS):
            try:
                with contextlib.suppress(Declined):
                    trial.check_forward(triton, layout)
                    passed += 1
            except Exception as error:
                problems.append(f"{triton.id}, {case.label}, {layout}: {error!r}")
    return {"passed": passed, "problems": problems}


if __name__ == "__main__":
    files = watch_files()
    triton_ascend.PROGRAMS = 3  # So that small samples take several turns of a loop.
    Python.platform_names = ()
    chosen = subjects(LIBRARY, sys.argv[1:], torch.device("cpu"))
    results = {subject.operator.name: check(subject) for subject in chosen}
    print(json.dumps({"results": results, "files": sorted(files)}))
