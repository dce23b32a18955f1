"""PyTorch as it may be in another release, or with a vendor's package on top."""

import dataclasses
import re
import sys
from pathlib import Path

import pytest
import torch

import opforge
from opforge import ops, platforms
from opforge.frameworks.torch.devices import place_of
from support import PROBE, run


@pytest.mark.slow
def test_without_any_one_private_name_calls_work_after_one_warning():
    program = Path(__file__).with_name("without_private_names.py")
    printed = run(sys.executable, program, PROBE, env={"OMP_NUM_THREADS": 1}).stdout
    assert re.fullmatch(r"[1-9]\d+ names\n", printed), printed


@pytest.fixture
def blocked(monkeypatch):
    """The addresses of the tensors that the CPU is to say are in a vendor's format."""
    cpu, addresses = platforms.get("cpu"), set()
    access = dataclasses.replace(
        cpu.open_torch_device(torch, 0),
        private_format=lambda tensor: "BLOCKED" if tensor.data_ptr() in addresses else None,
    )
    monkeypatch.setattr(cpu, "open_torch_device", lambda torch, index: access)
    place_of.cache_clear()
    yield addresses
    place_of.cache_clear()


def test_a_private_format_is_declined_though_its_layout_has_a_plan(blocked):
    probe = opforge.load(PROBE)
    plain, private = torch.ones(2, 2, 64)
    blocked.add(private.data_ptr())

    with opforge.trace() as calls:
        for x in (plain, private, plain, private):
            probe.reduce_rows(x)

    assert [call.impl for call in calls] == ["vendor.cpu", "reference.torch"] * 2
    reason = opforge.which(probe.reduce_rows, private).rejected["vendor.cpu"]
    assert "x is in the format BLOCKED" in reason


def test_a_call_that_autocast_leaves_alone_runs_its_implementation_with_autocast_off():
    x = torch.randn(4, 8)

    with torch.autocast("cpu"), opforge.policy(prefer="reference"):
        out = ops.rope_matrix(x[None, None], torch.eye(8) / 3, x, x)

    torch.testing.assert_close(out[0, 0], x * x + x / 3 * x)
