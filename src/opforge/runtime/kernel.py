"""Loads a kernel library and checks that it speaks our ABI and this contract, or an earlier one."""

import ctypes
import os
from pathlib import Path
from typing import NamedTuple

from opforge.binaries.mounts import noexec_mount
from opforge.contract import Contract
from opforge.errors import BuildError
from opforge.runtime import growth

ABI_VERSION = 1
_STRIDED = 1
_BINDING_FLAGS = 0xFFFFFFFF00000000
_OPTIONAL, LAUNCH_ONLY, _WRITTEN = 0x10, 0x20, 0x40


class _Head(ctypes.Structure):
    """The start of OpforgeKernel."""

    _fields_ = (
        ("abi_version", ctypes.c_uint32),
        ("size", ctypes.c_uint32),
        ("flags", ctypes.c_uint64),
        ("signature", ctypes.c_char_p),
    )


class Kernel(NamedTuple):
    path: Path
    address: int
    """Of its OpforgeKernel. Libraries are never unloaded."""
    strided: bool
    taken: int
    """How many of the contract's parameters it was compiled with."""


def parameter_kinds(contract: Contract) -> bytes:
    """The parameters as core/arguments.h reads them."""
    return bytes(
        parameter.kind
        | _OPTIONAL * parameter.optional
        | LAUNCH_ONLY * parameter.launch_only
        | _WRITTEN * parameter.overwritten
        for parameter in contract.parameters
    )


def load_kernel(path: Path, contract: Contract) -> Kernel:
    refusal = f"cannot use {path} for {contract.name}"
    try:
        entry = ctypes.CDLL(str(path), os.RTLD_NOW | os.RTLD_LOCAL).opforge_kernel
    except OSError as error:
        if mount := noexec_mount(path):
            fix = "move it to another file system; for opforge's cache, set OPFORGE_CACHE_DIR"
            raise BuildError(refusal, found=f"{mount} is mounted noexec", fix=fix) from None
        raise BuildError(refusal, found=str(error), fix=f"opforge abi check {path}") from None
    except AttributeError:
        raise BuildError(
            refusal,
            needs="an exported function opforge_kernel",
            fix="end the source with OPFORGE_KERNEL(...)",
        ) from None
    entry.restype = ctypes.c_void_p
    if not (address := entry()):
        raise BuildError(refusal, found="opforge_kernel() returned NULL")
    head = _Head.from_address(address)
    if head.abi_version != ABI_VERSION:
        raise BuildError(
            refusal,
            needs=f"ABI version {ABI_VERSION}",
            found=f"ABI version {head.abi_version}",
            fix="rebuild it with this opforge, or install the opforge that built it",
        )
    if unknown := head.flags & _BINDING_FLAGS:
        raise BuildError(
            refusal,
            found=f"the flags {unknown:#x}, which it needs its caller to understand",
            fix="rebuild it with this opforge, or install the opforge that built it",
        )
    signature = (head.signature or b"").decode(errors="replace")
    for count in growth.counts(contract):
        if growth.earlier(contract, count).signature == signature:
            return Kernel(path, address, bool(head.flags & _STRIDED), count)
    raise BuildError(refusal, needs=contract.signature, found=signature, fix="rebuild it")
