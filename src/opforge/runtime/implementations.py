"""The kinds of implementation. Each accepts a call with a plan, or declines it with a reason."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from opforge import platforms
from opforge.errors import Error, Unavailable
from opforge.platforms import Platform
from opforge.platforms.tools import release
from opforge.project.kernels import PYTHON_FRAMEWORK, PYTHON_PACKAGE, python_files
from opforge.project.model import LIBRARY_ROOT, OperatorFolder
from opforge.runtime import growth, libraries, plugin_sources
from opforge.runtime.adapter import Call, Device, Planned, Prepared
from opforge.runtime.declarations import Declarations, missing_package, read_declarations
from opforge.runtime.kernel import Kernel, load_kernel
from opforge.runtime.plans import make_plan


class Implementation(ABC):
    def __init__(self, folder: OperatorFolder, identifier: str) -> None:
        self.folder = folder
        self.id = identifier
        self.kind = identifier.partition(".")[0]
        self.depends_on_launch_only = False
        """Whether it turned out to be older than a launch-only parameter, whose value then decides
        if it can take a call."""

    @property
    @abstractmethod
    def platform_names(self) -> Sequence[str]:
        """The platforms that it is written for. Empty if it is not tied to any."""

    def why_not_on(self, device: Device) -> str | None:
        """Why it is not meant for this device at all."""
        names = self.platform_names
        here = device.platform.name if device.platform else device.type
        if names and here not in names:
            return f"runs on {', '.join(names)}, and the tensors are on {here}"
        return None

    @abstractmethod
    def why_unavailable(self) -> str | None:
        """What this machine lacks for it, whatever the call."""

    @abstractmethod
    def prepare(self, call: Call) -> Prepared | str:
        """A plan for a call on a device that it is meant for, or the reason for declining."""

    def _why_too_old(self, count: int, values: Sequence[Any]) -> str | None:
        contract = self.folder.contract
        self.depends_on_launch_only = any(each.launch_only for each in contract.parameters[count:])
        return growth.why_too_old(contract, count, values)


class Native(Implementation):
    """A kernel library: the folder's own, or a plugin's source file or finished library."""

    def __init__(
        self, folder: OperatorFolder, identifier: str, platform: Platform, file: Path | None = None
    ) -> None:
        super().__init__(folder, identifier)
        self.platform = platform
        self._source = file or identifier.partition(".")[2]
        self._finder: Any = plugin_sources if file and file.suffix != ".so" else libraries
        self._kernels: dict[str | None, Kernel | str] = {}

    @property
    def platform_names(self) -> Sequence[str]:
        return (self.platform.name,)

    def why_unavailable(self) -> str | None:
        reason: str | None = self._finder.why_unavailable(self.folder, self.platform, self._source)
        return reason

    def kernel(self, arch: str | None) -> Kernel | str:
        """The loaded library, or why there is none. One that fails to build raises."""
        if arch not in self._kernels:
            try:
                path = self._finder.find_library(self.folder, self.platform, arch, self._source)
                self._kernels[arch] = load_kernel(path, self.folder.contract)
            except Unavailable as reason:
                self._kernels[arch] = str(reason)
        return self._kernels[arch]

    def kernel_for(self, arch: str | None, values: Sequence[Any]) -> Kernel | str:
        """The same, if the library has every parameter that this call sets."""
        kernel = self.kernel(arch)
        if isinstance(kernel, str):
            return kernel
        return self._why_too_old(kernel.taken, values) or kernel

    def prepare(self, call: Call) -> Prepared | str:
        if call.device.arch is None and self.platform.needs_known_arch:
            return f"opforge does not know which of {self.platform.name}'s chips this device is"
        kernel = self.kernel_for(call.device.arch, call.values)
        if isinstance(kernel, str):
            return kernel
        contract = self.folder.contract
        return make_plan(contract, self.id, kernel.address, kernel.strided, kernel.taken, call)


class Python(Implementation):
    """A file, or any object, with `launch` or a function named after the operator."""

    _needs: tuple[str, ...] = ()

    def __init__(self, folder: OperatorFolder, identifier: str, source: Path | object) -> None:
        super().__init__(folder, identifier)
        self._source: Any = source
        self._is_file = isinstance(source, Path)

    @cached_property
    def module(self) -> Any:
        return self.folder.module(self._source.name) if self._is_file else self._source

    @cached_property
    def _declared(self) -> Declarations:
        return read_declarations(self._source) if self._is_file else Declarations(None, ())

    @cached_property
    def function(self) -> Callable[..., Any]:
        """Has the contract's parameters, and raises if one that it lacks is set."""
        contract = self.folder.contract
        callee = growth.Callee(self._named_function(), self.folder, self._is_file)
        if callee.count == len(contract.parameters):
            return self._named_function()

        def function(*args: Any, **kwargs: Any) -> Any:
            values = contract.bind(*args, **kwargs)
            if reason := growth.why_too_old(contract, callee.count, values):
                raise Error(f"{self.id} of {contract.name} {reason}", fix="add that parameter")
            return callee(*values)

        return function

    def _named_function(self) -> Callable[..., Any]:
        function = getattr(self.module, self.folder.name, None)
        if not callable(function):
            raise Error(
                f"{self.id} of {self.folder.name} has nothing to call",
                needs=f"a function {self.folder.name} in its file under {self.folder.path}",
            )
        return function  # type: ignore[no-any-return]

    @cached_property
    def platform_names(self) -> Sequence[str]:
        if self.kind != "vendor":
            return ()
        names: Any = self._declared.platforms or getattr(self.module, "PLATFORMS", ())
        return [platforms.get(name).name for name in ([names] if isinstance(names, str) else names)]

    def why_not_on(self, device: Device) -> str | None:
        if device.framework != PYTHON_PACKAGE:
            return f"is written for {PYTHON_FRAMEWORK}"
        return super().why_not_on(device)

    def why_unavailable(self) -> str | None:
        return self._absence

    @cached_property
    def _absence(self) -> str | None:
        return missing_package(PYTHON_PACKAGE, *self._needs, *self._declared.packages)

    def prepare(self, call: Call) -> Prepared | str:
        if self._absence:
            return self._absence
        contract, module = self.folder.contract, self.module
        run, plan = self._callees
        if reason := self._why_too_old(run.count, call.values):
            return reason
        prepared: Prepared | str = run.direct()
        if getattr(module, "launch", None) is not None:
            strided, count = getattr(module, "STRIDED", False), len(contract.parameters)
            prepared = make_plan(contract, self.id, run.direct(), strided, count, call)
        if isinstance(prepared, str) or not plan:
            return prepared
        values = prepared.values if isinstance(prepared, Planned) else call.values
        answer = plan(*contract.planned(values))
        return prepared if answer is None else str(answer)

    @cached_property
    def _callees(self) -> tuple[growth.Callee, growth.Callee | None]:
        """What does the work, and its plan."""
        launch, plan = (getattr(self.module, name, None) for name in ("launch", "plan"))
        function = launch or self._named_function()
        run = growth.Callee(function, self.folder, self._is_file, with_outputs=launch is not None)
        return run, plan and growth.Callee(plan, self.folder, self._is_file, variadic=run.count)


class Triton(Python):
    _needs = ("triton",)

    def why_not_on(self, device: Device) -> str | None:
        if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            return "needs an accelerator, and the tensors are on cpu"
        return super().why_not_on(device)


class LibraryTriton(Triton):
    """The library's kernels are shaped for GPUs, and written for one release of Triton onwards."""

    def why_not_on(self, device: Device) -> str | None:
        if device.type == "npu":
            return "has tiles and grids for a GPU, which an NPU cannot hold"
        return super().why_not_on(device)

    def prepare(self, call: Call) -> Prepared | str:
        if not self._absence and release(found := import_module("triton").__version__) < (3, 6):
            return f"needs Triton 3.6 or newer, and this is {found}"
        return super().prepare(call)


def own_implementations(folder: OperatorFolder) -> Iterator[Implementation]:
    """What an operator's folder holds, in the default order."""
    for platform in platforms.known().values():
        for kernel in libraries.kernel_names(folder, platform):
            yield Native(folder, f"vendor.{kernel}", platform)
    triton = LibraryTriton if folder.project.root == LIBRARY_ROOT else Triton
    for identifier, path in python_files(folder.path):
        yield (triton if path.name == "portable.py" else Python)(folder, identifier, path)
