"""Every operator in the library is right, and runs the kernels that were written for it."""

import pytest

import opforge
from opforge.quality.cases import open_device
from opforge.quality.subject import subjects
from opforge.quality.verify import verify
from support.gpus import is_hopper
from support.library import LIBRARY, cases

every_operator = pytest.mark.parametrize("name", LIBRARY.operators)


def written_for(name, device):
    """The ids that an operator's files promise, found without the runtime's help."""
    files = {path.name for path in LIBRARY.operators[name].path.iterdir()}
    ids = {f"portable.{file[9:-3]}" for file in files if file.startswith("portable_")}
    if files & ({"cpu.cc"} if device == "cpu" else {"cuda.cu", "gpu.cu"}):
        ids.add(f"vendor.{device}")
    if "cuda_hopper.cu" in files and is_hopper(device):
        ids.add("vendor.cuda_hopper")
    if "portable.py" in files and device != "cpu":
        ids.add("portable.triton")
    return ids | {"reference.torch"}


@pytest.mark.slow
@every_operator
def test_verify_runs_and_passes_every_implementation(name, device, fallbacks):
    (subject,) = subjects(LIBRARY, [name], open_device(device))

    results = verify(subject)

    assert [f"{each.impl}: {each.detail}" for each in results if not (each.ok and each.calls)] == []
    assert {each.impl for each in results} >= written_for(name, device)
    fallbacks.clear()  # Some samples are there to be declined.


@every_operator
def test_a_plain_call_reaches_a_kernel_in_every_dtype_but_float64(name, device, fallbacks):
    (subject,) = subjects(LIBRARY, [name], open_device(device))
    kernels = {each.id for each in subject.implementations()} - {"reference.torch"}

    for dtype in set(subject.contract.dtypes) - {opforge.float64}:
        with opforge.trace() as calls:
            for case in cases(name, dtype, device)[:3]:
                subject.positional(subject.function)(*case.args)

        assert kernels & {call.impl for call in calls if call.op == name} or not kernels, dtype
    fallbacks.clear()
