"""An operator's torch.library registration: the path of every call that something observes."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from opforge.contract import Contract
from opforge.frameworks.imports import once_imported
from opforge.frameworks.torch import compat, flops, host, transforms, varying
from opforge.frameworks.torch.autograd import Gradients
from opforge.frameworks.torch.devices import torch_value
from opforge.frameworks.torch.schema import free_name, has_stand_in, schema
from opforge.runtime.registry import Operator
from opforge.runtime.site import Site

_UNHANDLED = object()
"""What `attempt` gives for a call that must go on through the dispatcher."""

_DTENSOR = "torch.distributed.tensor"


class Registered:
    """Lives as long as the process. Loading its project again points it at the new code."""

    _all: ClassVar[dict[tuple[Path, str, str], "Registered"]] = {}

    contract: Contract
    run: Callable[..., Any]
    attempt: Callable[..., Any]
    gradients: Gradients
    operator: Operator
    _defaults: list[Any]

    @classmethod
    def of(cls, site: Site, gradients: Gradients) -> "Registered":
        operator, contract, run = site.operator, site.contract, site.compiled.run
        key = (
            operator.folder.project.root,
            operator.package,
            schema(contract, contract.name) + contract.signature,
        )
        if key not in cls._all:
            cls._all[key] = cls(*free_name(operator.package, contract.name), contract)
        registered = cls._all[key]
        registered.contract, registered.run, registered.gradients = contract, run, gradients
        registered._defaults = [torch_value(each.default) for each in contract.parameters]
        registered.operator = operator
        registered.attempt = host.gate(
            site.compiled, host.BELOW_AUTOGRAD, lambda *_: _UNHANDLED, gradients.recorder(run)
        )
        return registered

    def __init__(self, namespace: str, name: str, contract: Contract) -> None:
        tags = [torch.Tag.pt2_compliant_tag]
        if contract.bounded:
            tags += [torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe]
        self._stand_ins = {i for i, p in enumerate(contract.parameters) if has_stand_in(p)}
        self._library = library = torch.library.Library(namespace, "FRAGMENT")

        def define(name: str) -> Any:
            library.define(schema(contract, name), tags=tags)
            library.impl(name, self._compute, "CompositeExplicitAutograd")
            torch.library.register_fake(f"{namespace}::{name}", self._fake, lib=library)
            return getattr(getattr(torch.ops, namespace), name).default

        self.op = define(name)
        library.impl(name, self._autograd, "Autograd", with_keyset=True)
        self._below: Callable[..., Any] = functools.partial(compat.redispatch, self.op)
        if not compat.can_redispatch:
            twin = define(f"{name}_below_autograd")
            library.impl(twin, torch.library.fallthrough_kernel, "Autograd")
            self._below = lambda keys, *args: twin(*args)
        self._register_autocast(self.op)
        self.call: Callable[..., Any] = self.op
        """The operator, or a function that picks one of its overloads."""
        if varying.places(contract):
            self._register_varying(namespace, name, contract, tags)
        torch.library.register_vmap(self.op, self._vmap, lib=library)
        # Both are slow to import, and most programs use neither.
        once_imported("torch.utils.flop_counter", self._register_flops)
        once_imported(_DTENSOR, self._register_dtensor)

    def _register_varying(
        self, namespace: str, name: str, contract: Contract, tags: list[torch.Tag]
    ) -> None:
        library, packet = self._library, self.op.overloadpacket
        library.define(
            schema(contract, f"{name}.symbolic", varying.places(contract)), tags=tags[:1]
        )
        # A CUDA graph would replay the number that it was captured with.
        tags = [*tags, torch.Tag.cudagraph_unsafe]
        library.define(schema(contract, f"{name}_opforge_boxed", first=varying.BOXES), tags=tags)
        boxed = getattr(getattr(torch.ops, namespace), f"{name}_opforge_boxed").default

        def decompose(*args: Any) -> Any:
            args = self._whole(args)
            places = varying.symbolic_places(self.contract, args)
            tensors = (tensor for _, tensor in self.contract.each_tensor(args))
            if not places or compat.is_transformed(tensors):
                return self.op(*args)
            return self._watched_autograd(functools.partial(varying.box, boxed, places), args)

        def compute(boxes: Any, places: Any, *args: Any) -> Any:
            return self.run(*varying.unbox(boxes, places, self._whole(args)))

        def fake(boxes: Any, places: Any, *args: Any) -> Any:
            return self._fake(*args)

        library.impl(packet.symbolic, decompose, "CompositeImplicitAutograd")
        self._register_autocast(packet.symbolic)
        library.impl(boxed, compute, "CompositeExplicitAutograd")
        library.impl(boxed, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(boxed, fake, lib=library)
        self.call = varying.chooser(contract, self.op, packet.symbolic)

    def _register_autocast(self, op: Any) -> None:
        def kernel(*args: Any) -> Any:
            args = self._whole(args)
            with compat.without_autocast(self.contract.leading_tensor(args)):
                return op(*transforms.autocast(self.contract, args))

        for key in compat.AUTOCAST_KEYS:
            self._library.impl(op, kernel, key)

    def _register_flops(self) -> None:
        def formula(*args: Any, out_val: Any, **named: Any) -> int:
            return flops.count(self.contract, self.operator.reference(), self._whole(args))

        counter = sys.modules["torch.utils.flop_counter"]
        counter.register_flop_formula(self.op.overloadpacket, get_raw=True)(formula)

    def _register_dtensor(self) -> None:
        """For inference mode, which skips the autograd kernel."""

        def rule(cls: type, op: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
            return self._on_dtensors(self._whole(args))

        dtensor = sys.modules[_DTENSOR].DTensor
        torch.library.register_torch_dispatch(self.op, dtensor, rule, lib=self._library)

    def _on_dtensors(self, args: Sequence[Any]) -> Any:
        from opforge.frameworks.torch import dtensors

        return dtensors.call(self.operator.folder, self.op, args)

    def _decomposed(self, args: Sequence[Any], purpose: str) -> Any:
        transforms.check(self.contract, args)
        return self.gradients.through_reference(args, purpose)

    def _whole(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The dispatcher drops trailing arguments that have their defaults."""
        if self._stand_ins:
            args = [
                self._defaults[i] if arg is None and i in self._stand_ins else arg
                for i, arg in enumerate(args)
            ]
        return (*args, *self._defaults[len(args) :])

    def _compute(self, *args: Any) -> Any:
        return self.run(*self._whole(args))

    def _fake(self, *args: Any) -> Any:
        # PyTorch's caches know an operator by name, and would keep a backward rule from before an
        # edit. This runs before they are asked, on the thread that asks them.
        tag = torch.compiler.config.cache_key_tag
        if (digest := self.operator.folder.project.modules.digest) not in tag:
            torch.compiler.config.cache_key_tag = f"{tag} opforge:{digest}"
        return transforms.fake(self.contract, self._whole(args))

    def _vmap(self, info: Any, in_dims: Sequence[Any], *args: Any) -> Any:
        return transforms.vmap(self.contract, self.op, info.batch_size, in_dims, self._whole(args))

    def _autograd(self, keys: Any, *args: Any) -> Any:
        args = self._whole(args)
        # Plain tensors, as in a compiled graph, need no second trip through the dispatcher.
        if (result := self.attempt(*args)) is not _UNHANDLED:
            return result
        return self._watched_autograd(functools.partial(self._below, keys), args)

    def _watched_autograd(self, below: Callable[..., Any], args: Sequence[Any]) -> Any:
        def next_level(*values: Any) -> Any:
            # A node turns both modes off, but an enclosing transform must still see the call.
            with torch.enable_grad(), compat.forward_grad_enabled(True):
                return below(*values)

        tensors = [tensor for _, tensor in self.contract.each_tensor(args)]
        dtensor = getattr(sys.modules.get(_DTENSOR), "DTensor", ())
        if any(isinstance(tensor, dtensor) for tensor in tensors):
            return self._on_dtensors(args)
        if host.exporting_onnx():
            return self._decomposed(args, "ONNX form")
        if self.gradients.has_tangent(args):
            return self._decomposed(args, "forward-mode derivative")
        transformed = compat.is_transformed(tensors)
        if transformed and not compat.nodes_work_in_transforms:
            return self._decomposed(args, "derivative under torch.func")
        if not self.gradients.needed(args):
            return below(*args)
        if not transformed:
            return self.gradients.recorder(below)(*args)
        with compat.inside_transform():
            return self.gradients.recorder(next_level)(*args)
