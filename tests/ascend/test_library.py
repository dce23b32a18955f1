"""The library's wrappers of aclnn, run on the CPU's tensors against the stand-in for CANN."""

import pytest
import torch

import opforge
from opforge import platforms
from opforge.project.kernels import REFERENCE
from opforge.quality.results import Result
from opforge.quality.subject import subjects
from opforge.quality.verify import verify
from opforge.runtime import _caller
from opforge.runtime.implementations import Native
from support.library import LIBRARY
from support.npu import offered

pytestmark = pytest.mark.slow

NAMES = ["rms_norm", "swiglu", "rope", "generic_gemm", "rope_matrix"]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def libraries(cann):
    return cann.build(LIBRARY)


@pytest.fixture
def wrapped(libraries, monkeypatch):
    """Gives an operator whose first implementation is its wrapper, and last its reference."""

    def subject_of(name):
        (subject,) = subjects(LIBRARY, [name], CPU)
        folder, operator = subject.operator.folder, subject.operator
        wrapper = Native(folder, "vendor.ascend", platforms.get("cpu"), libraries[name])
        chosen = [wrapper, operator.implementations()[-1]]
        monkeypatch.setattr(operator, "implementations", lambda: chosen)
        _caller.clear_cache()
        return subject

    yield subject_of
    _caller.clear_cache()


@pytest.mark.parametrize("name", NAMES)
def test_verify_passes_it(name, wrapped):
    wrapper, _ = verify(wrapped(name), crashed=[Result(name, REFERENCE, skipped=True)])

    assert offered(name)[0].id == wrapper.impl == "vendor.ascend"
    assert wrapper.ok and wrapper.calls, wrapper.detail
    # The stand-in holds CANN's limits, and a wrapper is to know them itself. 11 is float64.
    refusals = [reason for reason in wrapper.declined if "refuses" in reason]
    assert all(reason.endswith("no support for dtype 11") for reason in refusals), refusals


def projections(batch, length):
    """q, k and the tables as a Llama layer has them."""
    q, k = (torch.randn(batch, length, heads, 64).transpose(1, 2) for heads in (32, 8))
    return q, k, torch.rand(1, length, 64), torch.rand(1, length, 64)


def rotary_matrix():
    return torch.randn(1, 2, 5, 64), torch.randn(64, 64), torch.rand(5, 64), torch.rand(5, 64)


@pytest.mark.parametrize(
    ("name", "make", "operators"),
    [
        ("rms_norm", lambda: (torch.randn(2, 3, 64), torch.randn(64)), "RmsNorm"),
        ("swiglu", lambda: torch.randn(2, 3, 128).chunk(2, -1), "SwiGlu"),
        ("swiglu", lambda: torch.randn(1, 128).chunk(2, -1), "SwiGlu"),
        ("swiglu", lambda: torch.randn(2, 3, 128).chunk(2, -1)[::-1], "Silu Mul"),
        ("swiglu", lambda: torch.randn(2, 3, 64).unbind(), "Silu Mul"),
        ("rope", lambda: projections(2, 16), "Rotary Rotary"),
        ("rope", lambda: projections(4, 1), "Rotary Rotary"),
        ("generic_gemm", lambda: (torch.randn(2, 3, 8), torch.randn(4, 8).mT), "Mm"),
        ("generic_gemm", lambda: (torch.randn(3, 8), torch.randn(8, 4), torch.randn(4)), "Addmm"),
        ("rope_matrix", rotary_matrix, "RotaryV2"),
    ],
)
def test_a_models_calls_reach_canns_own_operator(name, make, operators, wrapped, cann):
    subject, args = wrapped(name), make()
    cann.ran()

    got = subject.function(*args)

    assert cann.ran() == operators.split()
    torch.testing.assert_close(got, subject.operator.reference()(*filled(subject, args)))


def filled(subject, args):
    return [*args, *(each.default for each in subject.contract.parameters[len(args) :])]


def test_without_the_newer_rotary_operator_rope_matrix_builds_and_declines(
    libraries, wrapped, cann, monkeypatch
):
    header = cann.home / "include/aclnnop/aclnn_rotary_position_embedding_v2.h"
    aside = header.rename(cann.home / "aside.h")
    try:
        monkeypatch.setitem(
            libraries, "rope_matrix", *cann.build(LIBRARY, ["rope_matrix"]).values()
        )
    finally:
        aside.rename(header)

    choice = opforge.which(wrapped("rope_matrix").module.rope_matrix, *rotary_matrix())

    assert choice.rejected == {"vendor.ascend": "this CANN has no aclnnRotaryPositionEmbeddingV2"}
