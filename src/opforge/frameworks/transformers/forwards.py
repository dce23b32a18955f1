"""The forward methods that accelerate installs. Each takes the family and the module first."""

import functools
import sys
from typing import Any

import torch
from torch.nn.functional import linear, pad
from torch.utils.checkpoint import checkpoint
from transformers import modeling_outputs
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from opforge.frameworks.package import library
from opforge.frameworks.transformers.families import Family
from opforge.runtime import scope

ops = library()

SILU_CLASSES = ("SiLU", "SiLUActivation")


def norm(family: Family, module: Any, hidden_states: torch.Tensor) -> Any:
    weight = module.weight
    if hidden_states.dtype is not weight.dtype:
        hidden_states, weight = _promoted(hidden_states, weight)
    return ops.rms_norm(hidden_states, weight, module.variance_epsilon)


def mlp(family: Family, module: Any, x: torch.Tensor) -> Any:
    if not _is_plain_silu(module.act_fn):
        return type(module).forward(module, x)
    gate, up, down = module.gate_proj(x), module.up_proj(x), module.down_proj
    if not (gate.requires_grad and _worth_recomputing(down)):
        return down(ops.swiglu(gate, up))
    # The backward pass runs swiglu again, and stops short of the product. By then the module may
    # hold other weights, as after functional_call, so these go in as arguments.
    gated = functools.partial(_gated, scope.current.get())
    return checkpoint(
        gated, gate, up, down.weight, down.bias, use_reentrant=False, preserve_rng_state=False
    )


def attention(
    family: Family,
    module: Any,
    hidden_states: torch.Tensor,
    position_embeddings: Any = None,
    attention_mask: Any = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, Any]:
    tokens = hidden_states.shape[:-1]
    shape = (*tokens, -1, module.head_dim)
    q, k = module.q_proj(hidden_states).view(shape), module.k_proj(hidden_states).view(shape)
    v = module.v_proj(hidden_states).view(shape).transpose(1, 2)
    if family.head_norms:
        q, k = module.q_norm(q), module.k_norm(k)
    cos, sin = position_embeddings
    if q.dtype is not cos.dtype:
        q, k, cos, sin = _promoted(q, k, cos, sin)
    # Tokens stay outermost in memory, so that attention's output needs no copy.
    q, k = ops.rope(q, k, cos, sin, False, 2)
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    if past_key_values is not None:
        k, v = past_key_values.update(k, v, module.layer_idx)

    config = module.config
    if family.window:
        holder = config if family.window == "config" else module
        kwargs["sliding_window"] = getattr(holder, "sliding_window", None)
    eager = _modelling(family).eager_attention_forward
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, eager)
    dropout = module.attention_dropout if module.training else 0.0
    mixed, weights = attend(
        module, q, k, v, attention_mask, dropout=dropout, scaling=module.scaling, **kwargs
    )
    return module.o_proj(mixed.reshape(*tokens, -1)), weights


def layer(
    family: Family, module: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    second = module.post_attention_layernorm
    if args or not _can_absorb(second, hidden_states):  # Families order parameters differently.
        return type(module).forward(module, hidden_states, *args, **kwargs)
    kwargs.setdefault("attention_mask", None)
    mixed, _ = module.self_attn(hidden_states=module.input_layernorm(hidden_states), **kwargs)
    if mixed.dtype is not hidden_states.dtype:
        mixed = mixed.to(hidden_states.dtype)
    normed, summed = ops.add_rms_norm(mixed, hidden_states, second.weight, second.variance_epsilon)
    return summed + module.mlp(normed)


def router(family: Family, module: Any, hidden_states: torch.Tensor) -> tuple[Any, Any, Any]:
    logits = linear(hidden_states.reshape(-1, module.hidden_dim), module.weight)
    scores = logits.float() if family.float32_routing else logits
    weights, ids = ops.moe_topk(scores, module.top_k, getattr(module, "norm_topk_prob", True))
    return logits, weights, ids


def experts(
    family: Family,
    module: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> Any:
    if not _is_plain_silu(module.act_fn):
        return type(module).forward(module, hidden_states, top_k_index, top_k_weights)
    rows, row_index, offsets = ops.moe_permute(hidden_states, top_k_index, module.num_experts)
    gate, up = ops.grouped_matmul(rows, module.gate_up_proj.mT, offsets).chunk(2, dim=-1)
    rows = ops.grouped_matmul(ops.swiglu(gate, up), module.down_proj.mT, offsets)
    return ops.moe_unpermute(rows, row_index, top_k_weights).to(hidden_states.dtype)


def head(
    family: Family,
    module: Any,
    input_ids: Any = None,
    attention_mask: Any = None,
    position_ids: Any = None,
    past_key_values: Any = None,
    inputs_embeds: Any = None,
    labels: Any = None,
    use_cache: bool | None = None,
    *,
    logits_to_keep: Any = 0,
    **kwargs: Any,
) -> Any:
    """generate and Trainer read these parameters' names."""
    kwargs.update(
        input_ids=input_ids,
        attention_mask=attention_mask,
        position_ids=position_ids,
        past_key_values=past_key_values,
        inputs_embeds=inputs_embeds,
        use_cache=use_cache,
    )
    if not (
        labels is not None
        and module.training
        and isinstance(logits_to_keep, int)
        and logits_to_keep == 0
        and _setting(module, kwargs, "return_dict")  # A tuple would close the gap left by logits.
        and why_head_is_needed(module) is None
    ):
        return type(module).forward(module, labels=labels, logits_to_keep=logits_to_keep, **kwargs)

    kwargs.pop("return_dict", None)
    sparse = "Experts" in family.roles
    if sparse:
        kwargs["output_router_logits"] = _setting(module, kwargs, "output_router_logits")
    outputs = module.model(**kwargs)
    loss = _loss(outputs.last_hidden_state, module.lm_head.weight, labels, **kwargs)
    rest = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
    if not sparse:
        return modeling_outputs.CausalLMOutputWithPast(loss=loss, **rest)
    if kwargs["output_router_logits"]:
        rest["aux_loss"] = _modelling(family).load_balancing_loss_func(
            outputs.router_logits, module.num_experts, module.num_experts_per_tok, attention_mask
        )
        loss = loss + module.router_aux_loss_coef * rest["aux_loss"].to(loss.device)
    return modeling_outputs.MoeCausalLMOutputWithPast(loss=loss, **rest)


def why_head_is_needed(model: Any) -> str | None:
    """Why the loss cannot come straight from lm_head's weight. Adapters may come at any time."""
    if not _is_plain_linear(model.lm_head) or model.lm_head.bias is not None:
        return "lm_head is not a plain Linear without bias or hooks"
    if model.loss_function is not ForCausalLMLoss:
        return "it has a loss function of its own"
    return None


def _loss(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: torch.Tensor | None = None,
    **_: Any,
) -> Any:
    if shift_labels is None:
        shift_labels = pad(labels, (0, 1), value=ignore_index)[..., 1:]
    target = shift_labels.to(hidden.device).reshape(hidden.shape[:-1])
    if num_items_in_batch is None:
        return ops.linear_cross_entropy(hidden, weight, target, ignore_index)
    if torch.is_tensor(num_items_in_batch):
        num_items_in_batch = num_items_in_batch.to(hidden.device)
    return (
        ops.linear_cross_entropy(hidden, weight, target, ignore_index, "sum") / num_items_in_batch
    )


def _gated(
    forward: scope.Scope,
    gate: torch.Tensor,
    up: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
) -> Any:
    with scope.resumed(forward):  # A GPU's backward pass has a thread of its own.
        return linear(ops.swiglu(gate, up), weight, bias)


def _worth_recomputing(down: Any) -> bool:
    """Whether this projection would keep swiglu's output, a fifth of a layer's activations."""
    return (
        _is_plain_linear(down)
        and down.weight.requires_grad
        and not torch.compiler.is_compiling()
        and not torch._C._are_functorch_transforms_active()
        and torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    )


def _can_absorb(module: Any, hidden_states: torch.Tensor) -> bool:
    """Whether add_rms_norm can stand in for a call of this module."""
    forward = module.forward
    return (
        isinstance(forward, functools.partial)
        and forward.func is norm
        and not _has_hooks(module)
        and module.weight.dtype is hidden_states.dtype
    )


def _is_plain_linear(module: Any) -> bool:
    return (
        type(module) is torch.nn.Linear
        and type(module.weight) is torch.nn.Parameter
        and "forward" not in module.__dict__
        and not _has_hooks(module)
    )


def _is_plain_silu(module: Any) -> bool:
    return type(module).__name__ in SILU_CLASSES and not _has_hooks(module)


def _has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _setting(model: Any, kwargs: dict[str, Any], name: str) -> Any:
    given = kwargs.get(name)
    return getattr(model.config, name) if given is None else given


def _modelling(family: Family) -> Any:
    return sys.modules[family.source]


def _promoted(*tensors: torch.Tensor) -> list[torch.Tensor]:
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    return [tensor.to(dtype) for tensor in tensors]
