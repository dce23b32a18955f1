"""An operator's torch.library registration: the path of every call that something observes."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch._functorch.utils import enable_single_level_autograd_function

from opforge.build.modules import Modules
from opforge.contract import Contract
from opforge.contract.signature import NO_DEFAULT, Kind, Parameter
from opforge.errors import Error
from opforge.frameworks.torch import transforms
from opforge.frameworks.torch.autograd import Gradients
from opforge.runtime.registry import Operator

_TYPES = dict(zip(Kind, ("Tensor", "SymInt", "float", "bool", "str", "SymInt[]"), strict=True))
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastPrivateUse1")


class Registered:
    """Lives as long as the process. Loading its project again points it at the new code."""

    _all: ClassVar[dict[tuple[Path, str, str], "Registered"]] = {}

    contract: Contract
    run: Callable[..., Any]
    gradients: Gradients
    modules: Modules

    @classmethod
    def of(cls, operator: Operator, run: Callable[..., Any], gradients: Gradients) -> "Registered":
        contract = operator.folder.contract
        key = (
            operator.folder.project.root,
            operator.package,
            schema(contract) + contract.signature,
        )
        if key not in cls._all:
            cls._all[key] = cls(_free_namespace(operator.package, contract.name), contract)
        registered = cls._all[key]
        registered.contract, registered.run, registered.gradients = contract, run, gradients
        registered.modules = operator.folder.project.modules
        return registered

    def __init__(self, namespace: str, contract: Contract) -> None:
        name, tags = contract.name, [torch.Tag.pt2_compliant_tag]
        if contract.bounded:
            tags += [torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe]
        self._library = library = torch.library.Library(namespace, "FRAGMENT")
        library.define(schema(contract), tags=tags)
        packet = getattr(getattr(torch.ops, namespace), name)
        if not isinstance(packet, torch._ops.OpOverloadPacket):
            raise Error(f"PyTorch keeps the name {name!r} for itself", fix="rename the operator")
        self.op = packet.default
        library.impl(name, self._compute, "CompositeExplicitAutograd")
        library.impl(name, self._autograd, "Autograd", with_keyset=True)
        for key in _AUTOCAST_KEYS:
            library.impl(name, self._autocast(getattr(torch._C.DispatchKey, key)), key)
        torch.library.register_fake(self.op, self._fake, lib=library)
        torch.library.register_vmap(self.op, self._vmap, lib=library)

    def _whole(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The dispatcher drops trailing arguments that have their defaults."""
        return (*args, *[parameter.default for parameter in self.contract.parameters[len(args) :]])

    def _compute(self, *args: Any) -> Any:
        return self.run(*self._whole(args))

    def _fake(self, *args: Any) -> Any:
        # PyTorch's caches know an operator by name, and would keep a backward rule from before an
        # edit. This runs before they are asked, on the thread that asks them.
        tag = torch.compiler.config.cache_key_tag
        if (digest := self.modules.digest) not in tag:
            torch.compiler.config.cache_key_tag = f"{tag} opforge:{digest}"
        return transforms.fake(self.contract, self._whole(args))

    def _vmap(self, info: Any, in_dims: Sequence[Any], *args: Any) -> Any:
        return transforms.vmap(self.contract, self.op, info.batch_size, in_dims, self._whole(args))

    def _autocast(self, key: torch._C.DispatchKey) -> Callable[..., Any]:
        def kernel(*args: Any) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
                return self.op(*transforms.autocast(self.contract, self._whole(args)))

        return kernel

    def _autograd(self, keys: Any, *args: Any) -> Any:
        args = self._whole(args)

        def below(*values: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self.op.redispatch(keys & torch._C._after_autograd_keyset, *values)

        def next_level(*values: Any) -> Any:
            # A node turns both modes off, but an enclosing transform must still see the call.
            with torch.enable_grad(), torch.autograd.forward_ad._set_fwd_grad_enabled(True):
                return below(*values)

        if self.gradients.has_tangent(args):
            transforms.check(self.contract, args)
            return self.gradients.with_tangents(args)
        if not self.gradients.needed(args):
            return below(*args)
        if not torch._C._are_functorch_transforms_active():
            return self.gradients.record(below, *args)
        with enable_single_level_autograd_function():
            return self.gradients.record(next_level, *args)


def schema(contract: Contract) -> str:
    declared: list[str] = []
    defaulted = True  # A schema's defaults must come last.
    for index, parameter in reversed(list(enumerate(contract.parameters))):
        default = _default(parameter) if defaulted else ""
        defaulted = bool(default)
        kind = _TYPES[parameter.kind] + f"(a{index}!)" * parameter.overwritten
        declared.append(f"{kind}{'?' * parameter.optional} {parameter.name}{default}")
    returns = ", ".join(["Tensor"] * len(contract.outputs))
    returns = returns if len(contract.outputs) == 1 else f"({returns})"
    return f"{contract.name}({', '.join(reversed(declared))}) -> {returns}"


def _default(parameter: Parameter) -> str:
    """Empty if there is none, or if the schema language cannot spell it."""
    if parameter.default is NO_DEFAULT:
        return ""
    value = parameter.plain(parameter.default)
    if isinstance(value, str):
        return f'="{value}"' if value.isascii() and value.isidentifier() else ""
    if isinstance(value, float) and not (value == 0 or 1e-300 < abs(value) < 1e300):
        return ""
    return f"={value!r}"


def _free_namespace(package: str, name: str) -> str:
    """The package's name, numbered if another project or signature has this operator there."""
    candidates = itertools.chain([package], (f"{package}_{n}" for n in itertools.count(2)))
    return next(
        namespace
        for namespace in candidates
        if not torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}")
    )
