"""Operators on DTensors, over real processes and gloo. Each runs this file as a program."""

import contextlib
import datetime
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.flop_counter import FlopCounterMode

import opforge
from opforge import ops
from support import PROBE, REPOSITORY, write
from support.docs import fences

R, P, S0, S1, S2 = Replicate(), Partial(), *map(Shard, range(3))


def normal(*shape):
    return torch.randn(shape)


def spread(tensor, mesh, placements):
    """A leaf. None leaves it a plain tensor."""
    if placements is None:
        return tensor.clone().requires_grad_()
    placements = placements if isinstance(placements, list) else [placements]
    whole = distribute_tensor(tensor, mesh, [R if each == P else each for each in placements])
    local = whole.to_local()
    for axis, each in enumerate(placements):
        if each == P:  # Unequal shares, so that one cannot pass for the sum.
            ranks = mesh.size(axis)
            local = local * (mesh.get_local_rank(axis) + 1) / (ranks * (ranks + 1) / 2)
    made = DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
    return made.requires_grad_()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def as_list(result):
    return list(result) if isinstance(result, tuple) else [result]


def agree(function, mesh, *arguments):
    """Compare with the plain call. Gives the collectives' count, the outputs and the gradients."""
    plain = [spread(tensor, mesh, None) for tensor, _ in arguments]
    expected = [out for out in as_list(function(*plain)) if out.requires_grad]
    upstream = [torch.randn_like(out) for out in expected]
    expected += torch.autograd.grad(expected, plain, upstream)

    given = [spread(tensor, mesh, placements) for tensor, placements in arguments]
    with CommDebugMode() as forward:
        outputs = [out for out in as_list(function(*given)) if out.requires_grad]
    pairs = zip(upstream, outputs, strict=True)
    upstream = [distribute_tensor(grad, mesh, out.placements) for grad, out in pairs]
    with CommDebugMode() as backward:
        gradients = torch.autograd.grad(outputs, given, upstream)

    torch.testing.assert_close(
        [whole(each) for each in (*outputs, *gradients)], expected, rtol=1e-4, atol=1e-4
    )
    return forward.get_total_counts() + backward.get_total_counts(), outputs, gradients


def every_placement_is_right(mesh):
    x, weight = normal(3, 5, 7), normal(7)
    for of_x, of_weight in itertools.product([R, P, S0, S1, S2, None], [R, P, S0, None]):
        if of_x or of_weight:
            agree(ops.rms_norm, mesh, (x, of_x), (weight, of_weight))
    for of_gate, of_up in itertools.product([R, P, S0, S2], repeat=2):
        agree(ops.swiglu, mesh, (x, of_gate), (normal(3, 5, 7), of_up))
    agree(ops.rms_norm, mesh, (normal(1, 7), S0), (weight, R))  # One rank has no rows.
    q, k = normal(2, 6, 4, 8), normal(2, 3, 4, 8)  # The middle head of k serves both ranks.
    assert agree(ops.attention, mesh, (q, S1), (k, S1), (k + 1, S1))[0] > 0


def independent_axes_need_no_communication(mesh):
    x, weight = (normal(3, 5, 8), S1), (normal(8), R)
    q, k, table, tables = normal(3, 6, 5, 8), normal(3, 2, 5, 8), normal(5, 8), normal(3, 5, 8)
    calls = [
        (ops.rms_norm, x, weight),
        (ops.layer_norm, x, weight, weight),
        (ops.add_rms_norm, x, x, weight),
        (lambda x: ops.moe_topk(x, 2), x),
        *((gate, *[(x[0], axis)] * 2) for gate in (ops.swiglu, ops.geglu) for axis in (S1, S2)),
        *((ops.rope, (q, axis), (k, axis), *[(table, R)] * 2) for axis in (S0, S1)),
        (ops.rope, (q, S0), (k, S0), *[(tables, S0)] * 2),
        (ops.rope, (q, S2), (k, S2), *[(tables, S1)] * 2),
        (
            lambda *args: ops.rope(*args, unsqueeze_dim=2),
            *[(each.transpose(1, 2), S2) for each in (q, k)],
            *[(tables, R)] * 2,
        ),
        *((ops.rope_matrix, (q, a), (normal(8, 8), R), *[(table, R)] * 2) for a in (S0, S1)),
        (ops.rope_matrix, (q, S2), (normal(8, 8), R), *[(table, S0)] * 2),
        *((ops.attention, (q, axis), (k, axis), (k + 1, axis)) for axis in (S0, S1)),
        *((ops.generic_gemm, (x[0], a), (normal(8, 3), R), (normal(3), R)) for a in (S0, S1)),
        (ops.generic_gemm, (normal(8), R), (normal(8, 3), S1), (normal(3), S0)),
        (
            lambda a, b: ops.generic_gemm(a, b, trans_a=True, trans_b=True),
            *[(normal(8, 5), S1), (normal(3, 8), R)],
        ),
    ]
    for number, (function, *arguments) in enumerate(calls):
        assert agree(function, mesh, *arguments)[0] == 0, number

    _, (out,), (grad_x, grad_weight) = agree(ops.rms_norm, mesh, x, weight)
    assert (out.placements, grad_x.placements, grad_weight.placements) == ((S1,), (S1,), (P,))


def kernels_run_compiled_and_in_inference_mode(mesh):
    x, weight = torch.randn(3, 6, 8), torch.randn(8)
    compiled = torch.compile(ops.rms_norm, fullgraph=True, backend="aot_eager")
    given = spread(x, mesh, S1), spread(weight, mesh, R)
    plain = spread(x, mesh, None), spread(weight, mesh, None)
    expected = torch.autograd.grad(ops.rms_norm(*plain).square().sum(), plain)

    with opforge.trace() as calls:
        gradients = torch.autograd.grad(compiled(*given).square().sum(), given)
        with torch.inference_mode():
            out = ops.rms_norm(*given)

    torch.testing.assert_close([whole(each) for each in gradients], expected)
    torch.testing.assert_close(whole(out), ops.rms_norm(x, weight))
    assert out.placements == (S1,) and [call.impl for call in calls] == ["vendor.cpu"] * 3


def any_projects_operators_work(mesh, folder):
    probe, x = opforge.load(PROBE), torch.randn(5, 6)
    for placement in R, S0, S1:
        agree(probe.softmax, mesh, (x, placement))
        weight = distribute_tensor(x.clone(), mesh, [placement])
        probe.step(weight, distribute_tensor(x, mesh, [S0]), 2)
        torch.testing.assert_close(whole(weight), x / 2)
    assert torch.equal(whole(probe.positives(distribute_tensor(x[0], mesh, [S0]))), x[0][x[0] > 0])

    files = {info[1]: text for info, text in fences("docs/operators.md") if info[1:]}
    files["src/myops/reduce/row_norm/reference.py"] = "def row_norm(x): return x.norm(dim=-1)"
    write(folder, {**files, "pyproject.toml": 'tool.opforge.package = "myops"'})
    assert agree(opforge.load(folder).row_norm, mesh, (x, S0))[0] == 0

    for split, message in [('{"x": 0}', "leaves out out"), ('{"x": 2, "out": 0}', "no axis 2")]:
        write(folder, {"src/myops/reduce/row_norm/sharding.py": f"def splits(): yield {split}"})
        with pytest.raises(opforge.Error, match=message):
            opforge.load(folder).row_norm(spread(x, mesh, S0))


def counting_flops_starts_no_collective(rank):
    a, b = normal(4, 3), normal(3, 5)
    with FlopCounterMode(display=False) if rank == 0 else contextlib.nullcontext() as counter:
        ops.matmul_all_reduce(a, b), ops.all_gather_matmul(a, b)
    assert rank != 0 or counter.get_total_flops() == 2 * (4 + 8) * 3 * 5


def two_axes_of_a_mesh_combine(mesh):
    x, weight = normal(3, 5, 7), normal(7)
    for of_x in itertools.product([R, P, S0, S1, S2], repeat=2):
        count, _, _ = agree(ops.rms_norm, mesh, (x, list(of_x)), (weight, [R, R]))
        assert (count == 0) == (set(of_x) <= {R, S0, S1})
    q, k = normal(2, 8, 4, 8), normal(2, 2, 4, 8)
    agree(ops.attention, mesh, *[(each, [S1, S1]) for each in (q, k, k + 1)])


def run_ranks(count, folder):
    path = os.pathsep.join([str(REPOSITORY / "tests"), os.environ.get("PYTHONPATH", "")])
    env = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, __file__, str(rank), str(count), folder] for rank in range(count)]
    ranks = [subprocess.Popen(command, env=env) for command in commands]
    assert [rank.wait() for rank in ranks] == [0] * count


def test_two_ranks(tmp_path):
    run_ranks(2, tmp_path)


@pytest.mark.slow
def test_four_ranks_in_a_square(tmp_path):
    run_ranks(4, tmp_path)


def main(rank, count, folder):
    store, timeout = f"file://{folder}/store", datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", store, timeout, world_size=count, rank=rank)
    torch.manual_seed(0)
    if count == 4:
        two_axes_of_a_mesh_combine(init_device_mesh("cpu", (2, 2)))
    else:
        mesh = init_device_mesh("cpu", (2,))
        every_placement_is_right(mesh)
        independent_axes_need_no_communication(mesh)
        kernels_run_compiled_and_in_inference_mode(mesh)
        any_projects_operators_work(mesh, folder / str(rank))
        counting_flops_starts_no_collective(rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
