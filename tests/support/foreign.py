"""Checks a kernel library that this process cannot load, through platforms/native/host.c."""

import struct

import pytest
import torch

from opforge.build.builder import Builder
from opforge.build.kernel import KernelRequest
from opforge.build.recipe import INCLUDE
from opforge.contract.signature import Kind
from opforge.errors import Unavailable
from opforge.frameworks.torch.calls import describe_call
from opforge.frameworks.torch.devices import TORCH_DTYPES, own_dtype
from opforge.quality.cases import make_cases
from opforge.quality.lists import argument_of, items
from opforge.quality.oracle import Oracle
from support import run
from support.sdks import NATIVE

OK, DECLINED = 0, 2
HEADER, VALUE = struct.Struct("<ii248s"), struct.Struct("<iiq8s")
TENSOR = struct.Struct("<QiiiBBHQQQ")
GUARD = b"\xff" * 64


def build_host(folder, compiler="g++"):
    source = NATIVE / "host.c"
    run(compiler, "-xc", "-O1", f"-I{INCLUDE}", source, "-ldl", "-o", folder / "host")
    return folder / "host"


def build_kernel(folder, platform, archs=()):
    """The toolchain must be there. Only a library that the kernel needs may be absent."""
    builder = Builder()
    builder.compiler(platform)
    try:
        return builder.make(builder.recipe(KernelRequest(folder, platform), tuple(archs))).path
    except Unavailable as reason:
        pytest.skip(str(reason))


def wrong_answers(folder, host, library, scratch):
    """Run every sample in every dtype, and say how each differs from the reference."""
    contract, cpu = folder.contract, torch.device("cpu")
    reference = getattr(folder.module("reference.py"), folder.name)
    samples = list(contract.sample_cases())
    cases = [
        case for dtype in contract.dtypes for case in make_cases(contract, samples, dtype, cpu)
    ]
    calls = [SavedCall(contract, case.args, scratch / f"{i}.call") for i, case in enumerate(cases)]
    run(*host, library, *(call.path for call in calls))

    problems, accepted = [], 0
    written = {*contract.outputs, *(contract.names[index] for index in contract.overwritten)}
    for case, call in zip(cases, calls, strict=True):
        status, message, got = call.read()
        if status != OK:
            problems += [] if status == DECLINED else [f"{case.label}: status {status}: {message}"]
            continue
        accepted += 1
        results = {name: got[name] for name in got if argument_of(name) in written}
        if problem := Oracle(contract, reference, case).wrong_output(results):
            problems.append(f"{case.label}: {problem}")
    return problems if accepted else [*problems, "it ran no sample"]


class SavedCall:
    """Outputs start as NaN, and a guard follows each tensor."""

    def __init__(self, contract, args, path):
        self.contract, self.path, self.tensors = contract, path, {}
        outputs = [
            spec and torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype])
            for spec in describe_call(contract, args)[0].outputs
        ] + [torch.empty(1, dtype=torch.int64) for _ in contract.sizes]
        for output in filter(torch.is_tensor, outputs):
            _bytes(output).fill_(0xFF)
        names = (*contract.names, *contract.outputs, *contract.sizes)
        kinds = [each.kind for each in contract.parameters] + [Kind.TENSOR] * len(outputs)
        self.image = bytearray(HEADER.size + VALUE.size * len(names))
        values = b"".join(map(self._value, names, kinds, (*args, *outputs)))
        self.image[: HEADER.size + len(values)] = HEADER.pack(-1, len(names), b"") + values
        path.write_bytes(self.image)

    def read(self):
        image = bytearray(self.path.read_bytes())
        self.path.unlink()
        status, _, message = HEADER.unpack_from(image)
        whole, got = torch.frombuffer(image, dtype=torch.uint8), {}
        for name, (start, like) in self.tensors.items():
            end = start + like.nbytes
            assert image[end : end + len(GUARD)] == GUARD, f"the kernel wrote past {name}"
            got[name] = whole[start:end].view(like.dtype).view(like.shape)
        for name, size in zip(self.contract.bounded, self.contract.sizes, strict=True):
            got[name] = got[name][: int(got[size])]
        return status, message.rstrip(b"\0").decode(), got

    def _append(self, data):
        self.image += bytes(-len(self.image) % 64)
        start = len(self.image)
        self.image += data
        return start

    def _integers(self, values):
        return self._append(struct.pack(f"<{len(values)}q", *values))

    def _tensor(self, name, value):
        value, dtype = value.contiguous(), own_dtype(value.dtype)
        start = self._append(_bytes(value).numpy().tobytes() + GUARD)
        self.tensors[name] = (start, value)
        layout = (self._integers(value.shape), self._integers(value.stride()))
        return TENSOR.pack(start, 1, 0, value.ndim, dtype.code, dtype.bits, 1, *layout, 0)

    def _value(self, name, kind, value):
        if value is None:
            return bytes(VALUE.size)
        length = 0
        if kind is Kind.TENSOR:
            value = self._append(self._tensor(name, value))
        elif kind is Kind.TENSORS:
            described = [self._tensor(*item) for item in items(name, value).items()]
            length, value = len(value), self._append(b"".join(described))
        elif kind is Kind.STRING:
            length, value = len(value.encode()), self._append(value.encode() + b"\0")
        elif kind is Kind.INTS:
            length, value = len(value), self._integers(value)
        elif kind is Kind.DTYPE:
            dtype = own_dtype(value)
            value = dtype.code | dtype.bits << 8 | 1 << 16
        return VALUE.pack(
            kind, 64, length, struct.pack("<d" if kind is Kind.FLOAT else "<q", value)
        )


def _bytes(tensor):
    return tensor.reshape(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
