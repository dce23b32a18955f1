"""Traces a whole language model for one new token, with every module followed.

What transformers provides round the layers is not followed: the cache, the masks, the rotary
tables and the attention function. Each must be its own code, and becomes one node.
"""

import builtins
import functools
import sys
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from opforge.frameworks.torch import compat
from opforge.models import hub
from opforge.models.tracing import origins
from opforge.models.tracing.graph import Node, Unproved
from opforge.models.tracing.program import Program
from opforge.models.tracing.sandbox import Held, Sandbox
from opforge.models.tracing.symbols import Recorder, Symbol, plain
from opforge.models.tracing.trace import following, signature

_EXACT = ("sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3")
"""transformers' attention functions, which compute the same thing."""
_MASKS = {
    "create_causal_mask": "full_attention",
    "create_sliding_window_causal_mask": "sliding_attention",
}
_MASK_ARGUMENTS = {"config", "inputs_embeds", "attention_mask", "position_ids"}
_CACHE_NAMES = ("cache", "past_key_values")
_PASSED_THROUGH = {"position_ids", "use_cache", "dropout", "scaling"}
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
"""Those that transformers leaves behind, for outputs that are not asked for and for training."""
_GETTERS = ("get_text_config", "get_input_embeddings")


def trace_model(program: Program, model: Any) -> Node:
    """The logits. Each state's target, and the guards, name the model's own modules."""
    sandbox = _WholeModel(program)
    inputs: dict[str, Any] = {
        name: Symbol(sandbox.recorder, Node("input", (), name))
        for name in ("input_ids", "attention_mask", "position_ids")
    }
    parameters = signature(origins.undecorated(type(model).forward)).parameters
    inputs |= {name: _Cache(sandbox.recorder) for name in _CACHE_NAMES if name in parameters}
    program.pin("self", model)
    with following():
        output = sandbox.call_module(model, program.name(model), (), inputs | {"use_cache": True})
        logits = plain(output.logits)
    if any(node.mutates for node in sandbox.recorder.nodes):
        raise Unproved("overwrites a tensor")
    if any(node.op == "mask" for node in sandbox.tested):
        raise Unproved("decides what to do by whether there is a mask")
    return logits  # type: ignore[no-any-return]


def is_quiet(module: Any) -> bool:
    """Whether nothing would notice that it is not called."""
    if (hooks := compat.forward_hooks(module)) is None:
        return False
    for hook in hooks:
        if not (origins.comes_from(hook, "transformers") and hook.__name__ in _IDLE_HOOKS):
            return False
    call = type(module).__call__
    return (call is compat.module_call or origins.comes_from(call, "transformers")) and (
        "forward" not in module.__dict__ or origins.has_our_forward(module)
    )


class _Recorder(Recorder):
    def call(self, name: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        """x.shape[:-1] is taken to be [batch, tokens], which the matcher then checks of x."""
        match name, *plain(args):
            case "getitem", Node("getattr", [x, "shape"]), slice(start=None, stop=-1, step=None):
                return tuple(self.call("size", "size", Symbol(self, x), axis) for axis in (0, 1))
        return super().call(name, target, *args, **kwargs)


class _Cache:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def update(self, k: Symbol, v: Symbol, layer: int, *_: Any, **__: Any) -> tuple[Any, ...]:
        return tuple(self._recorder.add(Node("cached", (plain(x), layer))) for x in (k, v))

    def get_seq_length(self) -> Symbol:
        return self._recorder.add(Node("other"))


class _Output(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        return self.get(name)

    def __missing__(self, index: Any) -> Any:
        return [value for value in self.values() if value is not None][index]


class _WholeModel(Sandbox):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.recorder = _Recorder()
        self._masking = sys.modules["transformers.masking_utils"]
        self._modeling = sys.modules["transformers.modeling_utils"]

    def read(self, value: Any, path: str) -> Any:
        if (stand_in := self._stand_in(value)) is not None:
            self.program.pin(path, value)
            return stand_in
        return super().read(value, path)

    def _stand_in(self, value: Any) -> Any:
        if value is builtins.isinstance:
            return _is_instance
        if value is self._modeling.ALL_ATTENTION_FUNCTIONS:
            return SimpleNamespace(get_interface=self._attention_function)
        if isinstance(value, FunctionType) and value.__module__ == self._masking.__name__:
            return functools.partial(self._mask, value)
        if isinstance(value, type) and issubclass(
            value, sys.modules["transformers.utils"].ModelOutput
        ):
            return _Output
        if isinstance(value, torch.nn.Module) and not origins.swappable_function(value):
            return Held(self, value, self.program.name(value))  # Short paths make quick guards.
        return None

    def attribute(self, owner: Any, path: str, name: str) -> Any:
        if name in _GETTERS:
            return lambda: self.read(getattr(owner, name)(), f"{path}.{name}()")
        found = super().attribute(owner, path, name)
        return bool(found) if name == "training" else found

    def function(self, function: FunctionType, outermost: bool = False) -> Any:
        """Decorators rename arguments, record outputs or checkpoint. None of that is asked for."""
        return super().function(origins.undecorated(function), outermost)

    def call_module(self, module: Any, path: str, args: Any, kwargs: dict[str, Any]) -> Any:
        program, forward, name = self.program, type(module).forward, type(module).__name__
        quiet = f"{program.name(is_quiet)}({path})"
        if not is_quiet(module):
            program.require(f"not {quiet}")
            raise Unproved(f"has a module, {name}, with hooks or another forward")
        program.require(quiet)
        program.pin(f"type({path}).forward", forward)
        hub.require_no_other_kernel(program, module, None, path)
        if kwargs.get("return_dict") is True and origins.undecorated(forward) is not forward:
            del kwargs["return_dict"]  # The decorator would have taken it.
        if not hasattr(module, "rope_type"):
            try:
                return self.function(forward)(Held(self, module, path), *args, **kwargs)
            except Unproved as reason:
                if str(reason).startswith("has a module"):
                    raise
                raise Unproved(f"has a module, {name}, that {reason}") from None
        origins.require_unpatched(program, forward)
        call = self.recorder.add(Node("rotary", (module,), None, plain(args), plain(kwargs)))
        return tuple(self.recorder.add(Node("table", (plain(call), i))) for i in (0, 1))

    def _mask(self, function: FunctionType, **kwargs: Any) -> Any:
        origins.require_unpatched(self.program, function, depth=1)
        config, given = kwargs["config"], {k for k, value in kwargs.items() if value is not None}
        usual = given <= {*_MASK_ARGUMENTS, *_CACHE_NAMES} and getattr(config, "is_causal", True)

        def mask(kind: str | None) -> Symbol:
            window = config.sliding_window if kind == "sliding_attention" else None
            causal = usual and (kind == "full_attention" or window is not None)
            return self.recorder.add(Node("mask", (causal, window)))

        if function.__name__ == "create_masks_for_generate":
            return {kind: mask(kind) for kind in set(config.layer_types)}
        return mask(_MASKS.get(function.__name__))

    def _attention_function(self, chosen: str, eager: Any) -> Any:
        if chosen not in _EXACT:
            raise Unproved(f"is set to the attention implementation {chosen!r}")
        registries = [self._masking.ALL_MASK_ATTENTION_FUNCTIONS]
        registries += [self._modeling.ALL_ATTENTION_FUNCTIONS] * (chosen != "eager")
        for registry in registries:
            self.program.pin(f"{self.program.name(registry)}[{chosen!r}]", registry[chosen])
            origins.require_unpatched(self.program, registry[chosen])
        return functools.partial(self._attend, chosen)

    def _attend(self, chosen: str, module: Any, *tensors: Any, **kwargs: Any) -> tuple[Any, None]:
        if chosen == "eager":
            self._require_stock_eager(module._held[1])
        window, cap = kwargs.pop("sliding_window", None), kwargs.pop("softcap", None)
        unknown = [k for k, v in kwargs.items() if v is not None and k not in _PASSED_THROUGH]
        if unknown or kwargs.get("dropout") or not module.is_causal or len(tensors) != 4:
            raise Unproved(f"attends with {', '.join(unknown) or 'dropout, or not causally'}")
        cap = None if chosen == "sdpa" else cap  # That function ignores it.
        node = Node("attend", (*plain(tensors), kwargs.get("scaling"), window, cap))
        return self.recorder.add(node), None

    def _require_stock_eager(self, module: Any) -> None:
        """Each model has an eager function of its own, which transformers holds to the others."""
        forward = origins.undecorated(type(module).forward)
        origins.require_unpatched(self.program, forward.__globals__["eager_attention_forward"])


def _is_instance(value: Any, kinds: Any) -> bool:
    """Every symbol here is a tensor."""
    listed = kinds if type(kinds) is tuple else (kinds,)
    kinds = tuple(kind._held[1] if isinstance(kind, Held) else kind for kind in listed)
    if isinstance(value, Held):
        sandbox, held, path = value._held
        sandbox.program.pin(f"type({path})", type(held))
        return isinstance(held, kinds)
    return issubclass(torch.Tensor if isinstance(value, Symbol) else type(value), kinds)
