"""DDP and FSDP2 round the kernels of large batches, which test_distributed.py's CPUs cannot run."""

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import opforge
from opforge.models.projections import epilogues, sums
from support.gpus import is_hopper
from support.library import loss_epilogue_at_any_size
from support.models import batch, step, tiny

TRAINED = {"linear_swiglu", "swiglu_linear_backward"}
ADAPTED = {"lora_down", "lora_swiglu", "lora_swiglu_backward"}
EITHER = {"multi_matmul", "linear_cross_entropy_logits_backward"}


@pytest.fixture
def mesh(device, monkeypatch):
    monkeypatch.setattr(epilogues, "MIN_TOKENS", 0)
    monkeypatch.setattr(sums, "MIN_BUSY", 0)
    loss_epilogue_at_any_size(monkeypatch)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=dist.HashStore(), world_size=1, rank=0)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


def ddp(model, mesh):
    return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp2(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def accelerated(device, lora):
    model = tiny("llama", device, vocab_size=104)
    if lora:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        peft.inject_adapter_in_model(config, model)
    opforge.accelerate(model.bfloat16())
    return model


def second_step(model, device):
    """The loss and gradients after an update, which no copy of a weight may have missed."""
    step(model, batch(device) | {"use_cache": False})
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    results = step(model, batch(device, seed=1) | {"use_cache": False})
    return {
        name.removeprefix("module."): each.to_local() if isinstance(each, DTensor) else each
        for name, each in results.items()
    }


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("wrap", [ddp, fsdp2])
def test_a_wrapped_model_trains_as_it_does_alone(wrap, lora, device, mesh):
    expected = second_step(accelerated(device, lora), device)

    with opforge.trace() as calls:
        got = second_step(wrap(accelerated(device, lora), mesh), device)

    torch.testing.assert_close(got, expected)
    hoppers = EITHER | (ADAPTED if lora else TRAINED) if is_hopper(device) else set()
    assert {call.op for call in calls} & (EITHER | ADAPTED | TRAINED) == hoppers
