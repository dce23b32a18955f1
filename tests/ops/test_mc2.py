"""Two real processes over gloo. Each runs this file as a program."""

import datetime
import itertools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import opforge
from opforge import ops


def check(op, shard_a, shard_b, shard_out, leading, **options):
    """Compare a rank's output and gradients with its share of the unsharded product's."""
    torch.manual_seed(0)
    a, b = (
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((*leading, 11), (11, 7))
    )
    upstream = torch.randn(*leading, 7, dtype=torch.float64)
    grad_a, grad_b = torch.autograd.grad(a @ b, (a, b), upstream)

    own = [shard_a(a).detach().requires_grad_(), shard_b(b).detach().requires_grad_()]
    result = op(*own, **options)
    gradients = torch.autograd.grad(result, own, shard_out(upstream))

    torch.testing.assert_close(result, shard_out(a @ b))
    torch.testing.assert_close(gradients, (shard_a(grad_a), shard_b(grad_b)))


def agree_with_the_unsharded_result(rank):
    from support.docs import blocks

    def part(dim):
        return lambda tensor: tensor.tensor_split(2, dim)[rank]

    def skewed(tensor):
        return tensor.split([1, 4])[rank]

    group = dist.new_group([0, 1])
    for kind, impl in ("portable", "portable.distributed"), ("reference", "reference.torch"):
        with opforge.policy(prefer=kind), opforge.trace() as calls:
            for leading in [(517,), (5, 3), (1,)]:
                check(ops.matmul_all_reduce, part(-1), part(0), torch.clone, leading, group=group)
                check(ops.all_gather_matmul, part(0), part(1), part(-1), leading)
                check(ops.matmul_reduce_scatter, part(-1), part(0), part(0), leading)
            check(ops.all_gather_matmul, skewed, part(1), part(-1), (5,), rows=[1, 4])
        assert {call.impl for call in calls} == {impl}

    def compiled(op, **options):
        return torch.compile(
            lambda a, b: op(a, b, group, **options), backend="aot_eager", fullgraph=True
        )

    check(compiled(ops.all_gather_matmul, rows=[1, 4]), skewed, part(1), part(-1), (5,))
    check(compiled(ops.matmul_reduce_scatter, rows=[1, 4]), part(-1), part(0), skewed, (5,))
    exec(blocks("docs/operators/mc2.md", "python")[0], {})


def overlap_chunks_with_their_collectives(rank):
    """Rank 1 joins in only once rank 0 is on its last chunk, so rank 0 cannot have waited."""
    side, multiply, chunks = dist.new_group([0, 1]), torch.mm, itertools.count(1)

    def counting(*args, **kwargs):
        if next(chunks) == (1 if rank else 4):
            dist.barrier(side)
        return multiply(*args, **kwargs)

    with mock.patch("torch.mm", counting):
        result = ops.matmul_all_reduce(torch.ones(515, 3), torch.ones(3, 2))
    assert result.unique().item() == 6 and next(chunks) == 5


def survive_a_dead_rank(rank):
    groups = [dist.new_group([0, 1]) for _ in range(3)]
    dist.barrier()
    if rank == 1:
        os._exit(0)
    a = torch.ones(512, 4)
    operators = ops.matmul_all_reduce, ops.all_gather_matmul, ops.matmul_reduce_scatter
    for op, group in zip(operators, groups, strict=True):
        with pytest.raises(opforge.Error, match="another rank has died") as raised:
            op(a, a[:4], group)
        assert "Timed out" not in str(raised.value)


def test_two_ranks_over_gloo(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"], env=env)
        for rank in range(2)
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]


def test_a_lone_process_is_a_group_of_one():
    a = torch.randn(3, 3)

    assert opforge.which(ops.all_gather_matmul, a, a).impl == "portable.distributed"
    torch.testing.assert_close(ops.matmul_reduce_scatter(a, a), a @ a)
    with pytest.raises(opforge.Error, match="one entry for each rank"):
        ops.all_gather_matmul(a, a, rows=[3, 3])
    with pytest.raises(opforge.Error, match="must be a process group"):
        ops.matmul_all_reduce(a, a, [0, 1])


if __name__ == "__main__":
    rank, patience = int(sys.argv[1]), datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", patience, world_size=2, rank=rank)
    agree_with_the_unsharded_result(rank)
    overlap_chunks_with_their_collectives(rank)
    survive_a_dead_rank(rank)
    os._exit(0)  # The group is broken, and has nothing to shut down.
