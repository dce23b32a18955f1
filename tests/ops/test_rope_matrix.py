import pytest
import torch

from opforge import ops
from support.docs import blocks


def test_each_call_sees_the_matrix_as_it_is_now(device):
    x = torch.randn(2, 3, 5, 32, device=device)
    sin, cos = torch.randn(2, 5, 32, device=device)
    matrix = torch.eye(32, device=device).roll(16, 0)

    for edit in (
        lambda m: None,
        lambda m: m[:16].neg_(),
        lambda m: m.copy_(m[torch.randperm(32)]),
        lambda m: m[3].fill_(0.5),
        lambda m: m.zero_(),
    ):
        edit(matrix.data)  # Through .data, so that no version counter tells of it.
        turned = (x.double() @ matrix.double()).float()
        torch.testing.assert_close(ops.rope_matrix(x, matrix, sin, cos), x * cos + turned * sin)


def test_a_permutation_takes_the_fast_path(device):
    """Only that path leaves out the products with zero, which would spread an infinity."""
    x, ones = torch.ones(1, 1, 1, 128, device=device), torch.ones(1, 128, device=device)
    x[..., 0] = torch.inf

    result = ops.rope_matrix(x, torch.eye(128, device=device).roll(64, 0), ones, ones)

    assert result[..., 16:64].isfinite().all()


@pytest.mark.gpu
def test_it_never_waits_for_the_device():
    x, matrix = torch.randn(1, 2, 16, 16, device="cuda"), torch.eye(16, device="cuda")
    ops.rope_matrix(x, matrix, matrix, matrix)

    torch.cuda._sleep(2_000_000_000)
    ops.rope_matrix(x, matrix, matrix, matrix)

    assert not torch.cuda.current_stream().query()


def test_the_manuals_example():
    exec(blocks("docs/operators/rope_matrix.md", "python")[0], {})
