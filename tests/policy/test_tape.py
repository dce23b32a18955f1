"""The engine's record of launches, which the CPU's decoding step replays."""

import pytest
import torch

import opforge
from opforge.runtime import _caller


def site(operator):
    return operator._opforge_binding.compiled


def test_a_replay_reads_new_values_into_the_same_outputs_with_no_lookup(probe):
    tape, x = _caller.tape(), torch.ones(4)
    roots = tape.run(site(probe.checked_sqrt), x)
    tape.note(roots.add_, (1,))
    sums = tape.run(site(probe.window_sum), roots, 2)
    x.fill_(9)
    before = opforge.cache_info()

    calls = tape.replay()

    assert sums.tolist() == [8, 8, 8] and opforge.cache_info() == before
    assert [call.op for call in calls] == ["checked_sqrt", "window_sum"]
    x.fill_(-1)
    with pytest.raises(opforge.Error, match="checked_sqrt failed in the launch"):
        tape.replay()


def test_a_call_that_needs_a_copy_runs_but_cannot_be_replayed(probe):
    tape = _caller.tape()

    assert tape.run(site(probe.checked_sqrt), torch.full((4,), 4.0)[::2]).tolist() == [2, 2]
    assert tape.replay() is None
