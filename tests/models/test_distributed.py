"""Two real processes over gloo. Each runs this file as a program."""

import datetime
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp

import opforge
from support import REPOSITORY
from support.models import assert_as_accurate, batch, exactly, rounded_otherwise, step, tiny

LAYERS = {"rms_norm", "add_rms_norm", "rope", "swiglu"}
WHOLE = LAYERS | {"linear_cross_entropy"}


def inputs(seed):
    return {name: each[:, :10] for name, each in batch(seed=seed).items()} | {"use_cache": False}


def ddp(model, mesh):
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp2(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp2_with_lora(model, mesh):
    """The norms are units of their own, whose weights are freed as each returns."""
    for layer in model.model.layers:
        fully_shard(layer.input_layernorm, mesh=mesh)
    return fsdp2(model, mesh)


def adapted(model):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model)


def tensor_parallel(model, mesh):
    """The MLP's activations stay DTensors, sharded by column."""
    for layer in model.model.layers:
        plan = {
            **{f"self_attn.{name}_proj": tp.ColwiseParallel() for name in "qkv"},
            **{f"mlp.{n}_proj": tp.ColwiseParallel(use_local_output=False) for n in ("gate", "up")},
            **{name: tp.RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")},
        }
        tp.parallelize_module(layer, mesh, plan)
    return model


def sequence_parallel(model, mesh):
    """Between the blocks, and in the norms, each rank has half of the tokens."""
    tokens, whole = Shard(1), Replicate()
    gathered = {"input_layouts": (tokens,), "desired_input_layouts": (whole,)}
    for layer in model.model.layers:
        plan = {
            "input_layernorm": tp.SequenceParallel(),
            "post_attention_layernorm": tp.SequenceParallel(),
            "self_attn": tp.PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": tokens},
                desired_input_kwarg_layouts={"hidden_states": whole},
            ),
            "mlp": tp.PrepareModuleInput(**gathered),
            **{f"self_attn.{name}_proj": tp.ColwiseParallel() for name in "qkv"},
            **{f"mlp.{name}_proj": tp.ColwiseParallel() for name in ("gate", "up")},
            "self_attn.o_proj": tp.RowwiseParallel(output_layouts=tokens),
            "mlp.down_proj": tp.RowwiseParallel(output_layouts=tokens),
        }
        tp.parallelize_module(layer, mesh, plan)
    first = tp.PrepareModuleInput(
        input_layouts=(whole,), desired_input_layouts=(tokens,), use_local_output=True
    )
    ends = {
        "model.layers.0": first,
        "model.norm": tp.SequenceParallel(),
        "lm_head": tp.ColwiseParallel(input_layouts=tokens, output_layouts=whole),
    }
    return tp.parallelize_module(model, mesh, ends)


SCHEMES = {
    ddp: WHOLE,
    fsdp2: WHOLE,
    fsdp2_with_lora: WHOLE,
    tensor_parallel: WHOLE,
    sequence_parallel: LAYERS - {"add_rms_norm"},
}


def check_log_probs(model, given, expected):
    """The wrappers must see a backward pass that does not start from the model's loss."""
    model.zero_grad()
    scores = opforge.log_probs(model, **given).log_probs
    (-scores.sum() / scores.count_nonzero()).backward()
    for name, each in model.named_parameters():
        grad = each.grad.full_tensor() if isinstance(each.grad, DTensor) else each.grad
        torch.testing.assert_close(grad, expected[name.removeprefix("module.")])


def check(shard, when, mesh):
    # Data parallel ranks have a batch each, and average their gradients.
    seeds = [0, 1] if shard in (ddp, fsdp2, fsdp2_with_lora) else [0, 0]

    def averaged(model):
        one, other = ({k: v.clone() for k, v in step(model, inputs(s)).items()} for s in seeds)
        own = (one, other)[dist.get_rank()]
        return {name: (one[name] + other[name]) / 2 for name in one} | {"loss": own["loss"]}

    stock, model = (adapted(tiny()) if shard is fsdp2_with_lora else tiny() for _ in range(2))
    report = opforge.accelerate(model) if when == "before" else None
    model = shard(model, mesh)
    report = report or opforge.accelerate(model)
    with opforge.trace() as calls:
        results = step(model, inputs(seeds[dist.get_rank()]))
    got = {
        name.removeprefix("module."): each.full_tensor() if isinstance(each, DTensor) else each
        for name, each in results.items()
    }
    assert_as_accurate(
        got, averaged(stock), exactly(averaged, stock), rounded_otherwise(averaged, stock)
    )
    ran = {call.op for call in calls if not call.op.endswith("_backward")}
    listed = {op for used in report.replaced.values() for op in used}
    assert ran == SCHEMES[shard] == listed - {"lora"}
    assert ("lora" in listed) == (shard is fsdp2_with_lora)
    assert not [call for call in calls if call.impl == "reference.torch"]
    assert not report.bypassed
    if shard in (ddp, fsdp2):
        check_log_probs(model, inputs(seeds[dist.get_rank()]), got)

    report.undo()
    with opforge.trace() as calls:
        step(model, inputs(0))
    assert not calls


def check_fp8(shard, when, mesh):
    """Each rank scales its own tensors, so it rounds as a process alone would."""
    alone, model = tiny(), tiny()
    opforge.accelerate(alone, matmul="fp8")
    one, other = (step(alone, inputs(seed)) for seed in (0, 1))
    report = opforge.accelerate(model, matmul="fp8") if when == "before" else None
    model = shard(model, mesh)
    report = report or opforge.accelerate(model, matmul="fp8")

    results = step(model, inputs(dist.get_rank()))

    del results["loss"]
    for name, each in results.items():
        got, name = each.full_tensor() if shard is fsdp2 else each, name.removeprefix("module.")
        torch.testing.assert_close(got, (one[name] + other[name]) / 2)
    assert "scaled_matmul" in str(report) and not report.bypassed


@pytest.mark.slow
def test_sharding_before_or_after_accelerate_gives_the_stock_models_gradients(tmp_path):
    path = os.pathsep.join([str(REPOSITORY / "tests"), *filter(None, sys.path)])
    env = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, __file__, str(rank), tmp_path / "store"] for rank in range(2)]
    ranks = [
        subprocess.Popen(each, env=env, stdout=subprocess.PIPE, text=True) for each in commands
    ]
    try:
        outputs = [rank.communicate(timeout=600)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [output.count("passed") for output in outputs] == [2 * len(SCHEMES)] * 2, outputs


if __name__ == "__main__":
    tiny()  # While each rank still saves a checkpoint of its own.
    limit = datetime.timedelta(seconds=300)
    address = f"file://{sys.argv[2]}"
    dist.init_process_group("gloo", address, limit, world_size=2, rank=int(sys.argv[1]))
    for scheme in SCHEMES:
        for order in ("before", "after"):
            check(scheme, order, init_device_mesh("cpu", (2,)))
            if scheme in (ddp, fsdp2):
                check_fp8(scheme, order, init_device_mesh("cpu", (2,)))
            print(scheme.__name__, order, "passed", flush=True)
    dist.destroy_process_group()
