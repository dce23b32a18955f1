"""Any valid view gives the right answer."""

import pytest
import torch

import opforge
from opforge import ops
from support import ran

VIEWS = {
    "transposed": lambda make: make(16, 5).T,
    "sliced": lambda make: make(10, 40)[::2, 3:35:2],
    "offset": lambda make: make(7, 16)[2:],
    "misaligned": lambda make: make(81)[1:].view(5, 16),
    "broadcast rows": lambda make: make(1, 16).expand(5, 16),
    "broadcast columns": lambda make: make(5, 1).expand(5, 16),
    "overlapping": lambda make: make(20).unfold(0, 16, 1),
    "lazily negated": lambda make: torch.complex(make(5, 16), make(5, 16)).conj().imag,
    "empty": lambda make: make(5, 16)[:0],
}


def formula(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_what_its_values_do(device, view, needs_grad):
    x = VIEWS[view](lambda *shape: torch.randn(shape, device=device))
    weight = torch.randn(32, device=device)[::2].requires_grad_(needs_grad)

    with opforge.trace() as calls:
        result = ops.rms_norm(x, weight)

    torch.testing.assert_close(result, formula(x, weight))
    assert result.is_contiguous()
    assert ran(calls) == [f"rms_norm vendor.{device}"]


def test_memory_that_splits_an_element_is_copied_first():
    values, memory = torch.randn(16), bytearray(65)
    memory[1:] = values.numpy().tobytes()
    x = torch.frombuffer(memory, dtype=torch.float32, offset=1)

    torch.testing.assert_close(ops.rms_norm(x, values), formula(values, values))


def test_offsets_past_two_to_the_31(device):
    x = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device).as_strided((3, 64), (2**30, 1))
    x.copy_(torch.randn(3, 64))
    weight, eye = torch.ones_like(x[0]), torch.eye(64).to(x)
    near = x.contiguous()

    assert torch.equal(ops.rms_norm(x, weight), ops.rms_norm(near, weight))
    assert torch.equal(
        ops.rope_matrix(x[None, None], eye, x, x),
        ops.rope_matrix(near[None, None], eye, near, near),
    )


@pytest.mark.parametrize(
    "where",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_more_than_two_to_the_31_elements(where):
    row = torch.randn(1, 1, 64, 128, dtype=torch.bfloat16, device=where)
    x, weight, table = row.expand(1, 2**18 + 1, 64, 128), row[0, 0, 0], row[0, 0]
    swap = torch.eye(128).to(row).roll(64, 0)
    x = x.contiguous()

    for call in (
        lambda t: ops.rms_norm(t, weight),
        lambda t: ops.rms_norm_backward(t, t, weight, 1e-6)[0],
        lambda t: ops.rope_matrix(t, swap, table, table),
    ):
        torch.testing.assert_close(call(x)[:, -1:].clone(), call(row), atol=1e-2, rtol=1e-2)


def test_the_output_is_an_ordinary_tensor(device):
    x = torch.randn(2, 8, device=device)
    for prefer in ("vendor", "reference"):
        with opforge.policy(prefer=prefer):
            result = ops.rms_norm(x.T.contiguous().T, x[0])
            assert result.is_contiguous() and not result._is_view()
            assert result.resize_(100).numel() == 100
            with torch.inference_mode():
                assert ops.rms_norm(x, x[0]).is_inference()


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused():
    with pytest.raises(
        opforge.Error, match=r"x=float32\[8\] on cuda:0, weight=float32\[8\] on cpu"
    ):
        ops.rms_norm(torch.ones(8, device="cuda"), torch.ones(8))


def test_a_forward_call_allocates_its_output_and_little_else(device):
    x = torch.randn(2, 8, 256, 128, device=device)
    table, matrix = x[0, 0], torch.eye(128, device=device)
    for call in (
        lambda: ops.rms_norm(x, table[0]),
        lambda: ops.rope_matrix(x, matrix, table, table),
        lambda: ops.rope_matrix(x.transpose(0, 1), matrix, table, table),
    ):
        call()
        with torch.profiler.profile(profile_memory=True) as profile:
            call()
        events = profile.profiler.kineto_results.events()
        allocated = sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")
        assert x.nbytes <= allocated < 1.05 * x.nbytes
