"""Every operator in the library passes verify, in every implementation that can run here."""

import json

import pytest

from opforge.build.project import open_library
from opforge.quality.cases import open_device
from opforge.quality.subject import subjects
from opforge.quality.verify import verify
from support import REPOSITORY, cli

LIBRARY = open_library()


@pytest.mark.parametrize("name", LIBRARY.operators)
def test_verify(name, device):
    (subject,) = subjects(LIBRARY, [name], open_device(device))

    results = verify(subject)

    assert [f"{result.impl}: {result.detail}" for result in results if not result.ok] == []
    assert any(result.calls for result in results)


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["scalar", "avx2"])
def test_the_lower_instruction_sets(limit):
    native = [
        name for name, folder in LIBRARY.operators.items() if (folder.path / "cpu.cc").exists()
    ]
    arguments = [f"--op={name}" for name in native]

    done = cli(
        "verify",
        "--device=cpu",
        "--json",
        *arguments,
        env={"OPFORGE_CPU_ISA": limit},
        cwd=REPOSITORY,
    )

    results = json.loads(done.stdout)["results"]
    assert [result["op"] for result in results if result["impl"] == "vendor.cpu"] == native
