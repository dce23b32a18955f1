"""Remembers what Liger's MoE autotuning chose, since it compiles over 200 kernels to find out."""

import importlib.metadata
import json
from pathlib import Path
from typing import Any

import torch

RECORD = Path(__file__).with_suffix(".json")


def autotuners() -> dict[str, Any]:
    from liger_kernel.ops import fused_moe_kernels
    from triton.runtime import Autotuner

    return {k: v for k, v in vars(fused_moe_kernels).items() if isinstance(v, Autotuner)}


def _setting() -> str:
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("liger_kernel", "triton"))
    return ", ".join(["sm_{}{}".format(*torch.cuda.get_device_capability()), *versions])


def _records() -> dict[str, dict[str, list[str]]]:
    return json.loads(RECORD.read_text()) if RECORD.exists() else {}


def recall() -> bool:
    """Leave each autotuner the configurations that it chose on such a GPU, if it has run on one."""
    chosen = _records().get(_setting())
    for name, tuner in autotuners().items() if chosen else ():
        tuner.configs = [each for each in tuner.configs if str(each) in chosen[name]]
    return bool(chosen)


def record() -> None:
    """Call it after a step."""
    chosen = {
        name: sorted({str(each) for each in tuner.cache.values()})
        for name, tuner in autotuners().items()
    }
    RECORD.write_text(json.dumps(_records() | {_setting(): chosen}, indent=2) + "\n")
