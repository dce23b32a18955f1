# Generated from each op.py by `opforge stubs`. Edit those instead.
# fmt: off
# ruff: noqa
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "adamw",
    "add_rms_norm",
    "add_rms_norm_backward",
    "all_gather_matmul",
    "attention",
    "attention_backward",
    "decode_attention",
    "decode_gated_linear",
    "decode_linear",
    "geglu",
    "geglu_backward",
    "generic_gemm",
    "generic_gemm_activation_backward",
    "grouped_matmul",
    "grouped_matmul_backward",
    "layer_norm",
    "layer_norm_backward",
    "linear_cross_entropy",
    "linear_cross_entropy_backward",
    "linear_cross_entropy_bias_backward",
    "linear_cross_entropy_logits_backward",
    "linear_log_probs",
    "linear_log_probs_backward",
    "linear_swiglu",
    "lora_down",
    "lora_swiglu",
    "lora_swiglu_backward",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "matmul_reduce_scatter_backward",
    "moe_permute",
    "moe_topk",
    "moe_topk_backward",
    "moe_unpermute",
    "moe_unpermute_backward",
    "multi_matmul",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "paged_attention",
    "quantize",
    "quantize_swiglu",
    "quantize_transpose",
    "quantized_linear",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_backward",
    "rope_cache",
    "rope_matrix",
    "rope_matrix_backward",
    "sample",
    "scaled_matmul",
    "swiglu",
    "swiglu_backward",
    "swiglu_linear_backward",
    "swiglu_recompute_backward",
]

def adamw(params: Sequence[Tensor], grads: Sequence[Tensor], exp_avgs: Sequence[Tensor], exp_avg_sqs: Sequence[Tensor], step: int, lr: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-08, weight_decay: float = 0.01, grad_scale: Tensor | None = None) -> None:
    """One step of torch.optim.AdamW, in place. `step` counts from 1.

    The moments have the parameters' dtype or float32. Gradients are first multiplied by
    grad_scale [], which clips or unscales them with no pass of its own."""

def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-06, offset: float = 0.0, round_first: bool = True) -> tuple[Tensor, Tensor]:
    """rms_norm(x + residual, weight, ...) and x + residual, in one pass over [..., hidden]."""

def add_rms_norm_backward(dy: Tensor, dx: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    """The gradients of add_rms_norm, given its sum as x, and dy and dx for its two outputs."""

def all_gather_matmul(a: torch.Tensor, b: torch.Tensor, group: Any=None, *, rows: Sequence[int] | None=None) -> Any:
    """Every rank's a [rows, ..., K], joined along the first axis, @ this rank's b [K, N]."""

def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None) -> Tensor:
    """softmax(q @ k.T * scale) @ v, for q [B, H, S, D] and k and v [B, kv_heads, keys, D].

    Consecutive heads of q share one of k and v. If causal, query i sees keys 0 to i. The scale is
    1 / sqrt(D) unless given."""

def attention_backward(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logsumexp: Tensor, causal: bool, scale: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of attention(q, k, v), given dy, that of `out`, and the scores' logsumexp."""

def decode_attention(q: Tensor, k_cache: Tensor, v_cache: Tensor, starts: Tensor, slot: Tensor, scale: float, window: int | None = None, soft_cap: float | None = None) -> Tensor:
    """Attention of q [R, H, D], T tokens of each of B sequences in turn, over caches [B, G, S, D].

    Token t of sequence b is at place p = slot [1] + t. It attends to the places from
    max(starts[b], p - window + 1) to p, both included, that the cache has. The others may hold
    anything, and a row with no place gives zeros. A score s is scale * q . k, and then
    soft_cap * tanh(s / soft_cap)."""

def decode_gated_linear(x: Tensor, gate_weight: Tensor, up_weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None, norm_weight: Tensor | None = None, eps: float = 1e-06, offset: float = 0.0, round_first: bool = True, activation: str = 'silu') -> Tensor:
    """activation(x @ gate_weight.T) * (x @ up_weight.T), for a few rows x [R, K].

    The weights are [N, K]. bias and scales are [2N], the gate's first, and they and the norm are as
    in decode_linear. activation is \"silu\", \"gelu\" or \"gelu_tanh\"."""

def decode_linear(x: Tensor, weight: Tensor, weight2: Tensor | None = None, weight3: Tensor | None = None, bias: Tensor | None = None, scales: Tensor | None = None, residual: Tensor | None = None, norm_weight: Tensor | None = None, eps: float = 1e-06, offset: float = 0.0, round_first: bool = True, out_dtype: torch.dtype | None = None) -> Tensor:
    """The products of a few rows x [R, K] with up to three weights [N, K], side by side.

    bias [sum of N] and residual [R, sum of N] are added. int8 weights stand for themselves times
    scales [sum of N]. With a norm_weight, x is first rms_norm(x, norm_weight, eps, offset,
    round_first). out_dtype is x's, the default, or float32."""

def geglu(gate: Tensor, up: Tensor, approximate: str = 'tanh') -> Tensor:
    """gelu(gate) * up. The two halves of one packed projection are read without a copy.

    approximate is \"tanh\", as in Gemma, or \"none\" for the form with erf."""

def geglu_backward(dy: Tensor, gate: Tensor, up: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    """The gradients of geglu(gate, up, approximate), given dy, the gradient of its output."""

def generic_gemm(a: Tensor, b: Tensor, bias: Tensor | None = None, addend: Tensor | None = None, trans_a: bool = False, trans_b: bool = False, alpha: float = 1.0, beta: float = 1.0, activation: str | None = None) -> Tensor:
    """activation(alpha * op(a) @ op(b) + beta * addend + bias), of the shape [..., M, N].

    op(a) is [..., M, K] and op(b) is [K, N]; op swaps the last two axes where trans_a or trans_b
    says so. bias is [N]. addend has the output's shape, and is not read if beta is 0.
    activation is None, \"relu\" or \"gelu\" (the tanh form)."""

def generic_gemm_activation_backward(dy: Tensor, x: Tensor, activation: str) -> Tensor:
    """The gradient of x in generic_gemm's activation(x), given dy, the gradient of its output."""

def grouped_matmul(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Multiply each group of rows of x [T, K] by its own matrix of weight [E, K, N].

    offsets [E] holds each group's end row. Rows after the last group give zeros. weight may be a
    transposed view of [E, N, K], at no cost."""

def grouped_matmul_backward(dy: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """The gradient of grouped_matmul's weight: x.T @ dy over each group's rows."""

def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-05) -> Tensor:
    """Give each row of x [..., hidden] mean 0 and variance 1, then scale by weight and add bias.

    weight and bias are [hidden]. The arithmetic is in float32, and the result is rounded once."""

def layer_norm_backward(dy: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of layer_norm, given dy, the gradient of its output. No weight means ones."""

def linear_cross_entropy(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor, ignore_index: int=..., reduction: str='mean', bias: torch.Tensor | None=None, scale: float=1.0, soft_cap: float | None=None, label_smoothing: float=0.0, z_loss: float=0.0, precompute: str | None=None) -> Any:
    """cross_entropy(hidden @ weight.T, target) in float32, without holding all the logits.

    hidden is [..., width], weight [classes, width] and target [...]. The reduction is \"mean\", over
    the targets that are not ignored, \"sum\" or \"none\". The logits are (products + bias) * scale,
    then soft_cap * tanh(logits / soft_cap). Each counted token adds z_loss * logsumexp(logits)**2.

    precompute names the gradients to make in the forward pass, which saves computing the logits
    again: \"none\", \"hidden\" or \"all\". A PyTorch call that leaves it out gets what it will need."""

def linear_cross_entropy_backward(dloss: Tensor, hidden: Tensor, weight: Tensor, target: Tensor, normaliser: Tensor, ignore_index: int, reduction: str, frozen_weight: bool = False, bias: Tensor | None = None, scale: float = 1.0, soft_cap: float | None = None, label_smoothing: float = 0.0, z_loss: float = 0.0, precomputed: str = 'none') -> tuple[Tensor, Tensor]:
    """The gradients of linear_cross_entropy, given its loss's and each token's logsumexp.

    With frozen_weight, grad_weight has no rows. `precomputed` is the forward call's `precompute`,
    whose gradients are in `normaliser` too, and are only scaled."""

def linear_cross_entropy_bias_backward(dloss: Tensor, hidden: Tensor, weight: Tensor, target: Tensor, normaliser: Tensor, ignore_index: int, reduction: str, frozen_weight: bool, bias: Tensor, scale: float = 1.0, soft_cap: float | None = None, label_smoothing: float = 0.0, z_loss: float = 0.0, precomputed: str = 'none') -> tuple[Tensor, Tensor, Tensor]:
    """The results of linear_cross_entropy_backward, and the gradient of the bias too."""

def linear_cross_entropy_logits_backward(hidden: Tensor, weight: Tensor, target: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The cross entropy's gradient by the logits, hidden @ weight.T * scale, before it is divided.

    slopes / total[:, None] is softmax(logits) less one at the target. total is the sum of
    exp(logits - shift), where shift is 0 or the row's largest logit. normaliser is
    logsumexp(logits), and picked is the target's logit, or NaN for a target out of range."""

def linear_log_probs(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor, ignore_index: int=..., reduction: str='none', bias: torch.Tensor | None=None, scale: float=1.0, soft_cap: float | None=None, with_entropy: bool=False, with_accuracy: bool=False, precompute: str | None=None) -> Any:
    """Each target's log-probability, in float32, without holding all the logits.

    The logits and the reduction are as in linear_cross_entropy. It also gives, if asked, each
    token's entropy and whether its target is the argmax. Ignored tokens give zeros. With a
    reduction, the entropy is a metric and has no gradient."""

def linear_log_probs_backward(grad_log_probs: Tensor, grad_entropy: Tensor, hidden: Tensor, weight: Tensor, target: Tensor, normaliser: Tensor, entropy: Tensor, ignore_index: int, frozen_weight: bool = False, bias: Tensor | None = None, scale: float = 1.0, soft_cap: float | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of linear_log_probs, where the entropy has one too.

    With frozen_weight, grad_weight has no rows."""

def linear_swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """swiglu(gate, up), and gate = x @ gate_weight.T and up = x @ up_weight.T themselves.

    x is [..., width], and each weight is [inner, width]."""

def lora_down(x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], scale: float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
    """The first half of LoRA adapters that read one input: low = scale * x @ stacked_a.T.

    x is [tokens, width], each of a is [rank, width], and each of b is [any, rank]. stacked_a and
    stacked_b hold their rows in the dtype of x, for the products that follow."""

def lora_swiglu(gate: Tensor, up: Tensor, low: Tensor, b_gate: Tensor, b_up: Tensor, a_down: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    """swiglu between layers with LoRA adapters, in one pass over gate and up [tokens, width].

    The halves of low [tokens, 2 * rank] are x @ A.T for the gate and for up. Each, times scale and
    its B.T, is added to the base layer's result. low_down is scale * out @ a_down.T."""

def lora_swiglu_backward(dy: Tensor, dlow_down: Tensor, gate: Tensor, up: Tensor, low: Tensor, b_gate: Tensor, b_up: Tensor, a_down: Tensor, scale: float, wide: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of lora_swiglu, given those of its outputs.

    The rows of grad_factors are those of b_gate, b_up and a_down, flattened: in float32 if wide."""

def matmul_all_reduce(a: torch.Tensor, b: torch.Tensor, group: Any=None) -> Any:
    """The sum over the group of a [rows, ..., K] @ b [K, N], on every rank. K may differ."""

def matmul_reduce_scatter(a: torch.Tensor, b: torch.Tensor, group: Any=None, *, rows: Sequence[int] | None=None) -> Any:
    """This rank's rows of the sum over the group of a [rows, ..., K] @ b [K, N]. K may differ."""

def matmul_reduce_scatter_backward(dy: Tensor, a: Tensor, b: Tensor, group: str | None, rows: Sequence[int], rank: int) -> tuple[Tensor, Tensor]:
    """Both gradients of matmul_reduce_scatter, from one gathering of dy."""

def moe_permute(x: Tensor, expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Copy each token of x [..., hidden] once for each of its expert_ids [..., k], by expert.

    Gives rows [tokens * k, hidden], in token order within an expert; int32 row_index [..., k],
    the row that each choice became; and int32 offsets [num_experts], each expert's end row."""

def moe_topk(logits: Tensor, k: int, normalize: bool = True, scoring: str = 'softmax', bias: Tensor | None = None, groups: int = 1, top_groups: int = 1, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    """The k experts that score best by the \"softmax\" or \"sigmoid\" of logits [..., experts].

    Gives weights [..., k] and int64 expert_ids [..., k], best first. Of equals, the lower expert
    comes first. bias [experts] is added to the scores for choosing only. The experts form `groups`
    equal groups, each scored by the sum of its two best, and only the best top_groups are chosen
    from. The weights are the unbiased scores, scaled to a sum of one if asked, times scale."""

def moe_topk_backward(dy: Tensor, logits: Tensor, expert_ids: Tensor, normalize: bool, scoring: str = 'softmax', scale: float = 1.0) -> Tensor:
    """The gradient of moe_topk's logits, given dy, the gradient of its weights."""

def moe_unpermute(rows: Tensor, row_index: Tensor, weights: Tensor | None = None) -> Tensor:
    """Give each token the sum of its rows [rows, hidden], times weights [..., k] if given.

    row_index [..., k] is as moe_permute gives it. The weights may have any floating dtype."""

def moe_unpermute_backward(dy: Tensor, rows: Tensor, row_index: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradients of moe_unpermute(rows, row_index, weights), given dy, that of its output."""

def multi_matmul(outs: Sequence[Tensor], lefts: Sequence[Tensor], rights: Sequence[Tensor], terms: Sequence[int]) -> None:
    """Write sums of matrix products: outs[i] is the sum of the next terms[i] of lefts @ rights.

    All are matrices, and any may be a transposed view. What outs held is not read."""

def multi_tensor_l2norm(tensors: Sequence[Tensor], per_tensor: bool = False) -> tuple[Tensor, Tensor | None]:
    """The L2 norm [] of all the tensors together, and with per_tensor that of each [tensors].

    Both are float32, or float64 for float64."""

def multi_tensor_scale(tensors: Sequence[Tensor], scale: Tensor, found_inf: Tensor | None = None) -> None:
    """Multiply every tensor by scale [], in place.

    found_inf [] becomes 1 if a result is infinite or NaN, and otherwise keeps its value."""

def paged_attention(q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor, scale: float | None = None) -> Tensor:
    """Attention of one new token q [B, H, D] over caches [blocks, block_size, kv_heads, D].

    Sequence b is the first seq_lens[b] tokens of the blocks block_table[b]; what follows them is
    ignored, and an empty one gives zeros. The scale is 1 / sqrt(D) unless given."""

def quantize(x: Tensor, dtype: torch.dtype = ..., per_row: bool = False) -> tuple[Tensor, Tensor]:
    """Codes of 8 bits and a float32 scale, such that x [..., width] is about codes * scale.

    dtype is float8_e4m3fn, float8_e5m2 or int8. The scale is [], or [..., 1] with per_row. It maps
    the largest magnitude to the largest code. Where there is an infinity or a NaN, the scale is NaN
    and its codes are 0, so that whatever is computed from them is NaN."""

def quantize_swiglu(gate: Tensor, up: Tensor, dy: Tensor | None = None, dtype: torch.dtype = ..., copies: str = 'both', headroom: float = 1.0) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """quantize_transpose of silu(gate) * up [rows, width], which is never written to memory.

    Given its gradient dy, it quantises those of gate and up instead, as [rows, 2 * width]."""

def quantize_transpose(x: Tensor, y: Tensor | None = None, z: Tensor | None = None, axis: int = 0, dtype: torch.dtype = ..., copies: str = 'both', headroom: float = 1.0) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """quantize with one scale for x [rows, columns], and the codes' transpose from the same pass.

    y and z, if given, are joined to x along axis first, as the weights of q, k and v might be.
    transposed is [columns, rows], with zeros after each row up to a multiple of 16. copies is
    \"both\", \"plain\" or \"transposed\"; the one that is not asked for is None.

    A headroom above 1 saves reading x twice. The largest code then stands for headroom times the
    largest magnitude in every 32nd row, or for the largest of all if that is more. None is clipped."""

def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype = ..., per_row: bool = False, grad_dtype: torch.dtype | None = None) -> Tensor:
    """x [..., K] @ weight [N, K].T + bias [N], with x and weight quantised to dtype first.

    The gradients pass straight through the rounding. Their two products are quantised too, with
    the output's gradient in grad_dtype, or else in dtype. per_row gives the operands of each
    product a scale for each line along which it sums."""

def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-06, offset: float = 0.0, round_first: bool = True) -> Tensor:
    """Normalise x [..., hidden] by its root mean square and scale by offset + weight [hidden].

    round_first rounds the normalised x to its dtype before scaling, as Llama does. Without it,
    the product is taken in float32 and rounded once, as Gemma does."""

def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    """The gradients of rms_norm(x, weight, eps, offset), given dy, the gradient of its output."""

def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, unsqueeze_dim: int = 1, partial: bool = False) -> tuple[Tensor, Tensor]:
    """Rotate q and k [B, heads, S, D] by tables [S, D], [1, S, D] or [B, S, D].

    Column i pairs with i + D/2, or with its neighbour if interleaved. As in transformers,
    unsqueeze_dim=2 takes and gives [B, S, heads, D]. If partial, the tables may be R < D wide:
    the first R columns rotate as if they were all, and the rest pass through."""

def rope_backward(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, unsqueeze_dim: int, partial: bool = False) -> tuple[Tensor, Tensor]:
    """The transpose of rope: given its outputs' gradients as q and k, its inputs' gradients."""

def rope_cache(qkv: Tensor, k_cache: Tensor, v_cache: Tensor, slot: Tensor, positions: Tensor, cos: Tensor | None = None, sin: Tensor | None = None, q_norm_weight: Tensor | None = None, k_norm_weight: Tensor | None = None, eps: float = 1e-06, offset: float = 0.0, round_first: bool = True, interleaved: bool = False) -> Tensor:
    """Split qkv [R, (H + 2G) * D] into heads, rotate q and k, store k and v, and give q [R, H, D].

    The rows are T tokens of each of B sequences in turn. Token t's k and v go to place slot [1] + t
    of the caches [B, G, S, D], or nowhere if that is out of range.
    A norm weight [D] first applies rms_norm to each head. Then the first W <= D columns rotate, as
    in rope, by row positions[r] of the tables cos and sin [P, W], or by the nearest row there is."""

def rope_matrix(x: Tensor, matrix: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    """x * cos + (x @ matrix) * sin, for x [B, H, S, D] and tables [S, D] or [1, 1, S, D].

    Any matrix [D, D] is right. A signed permutation, as every rotary layout is, is fastest."""

def rope_matrix_backward(dy: Tensor, matrix: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    """The gradient of rope_matrix for x: dy * cos + (dy * sin) @ matrix.T."""

def sample(logits: Tensor, uniform: Tensor | None = None, seen: Tensor | None = None, banned: Tensor | None = None, repetition_penalty: float = 1.0, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    """The next token, int64 [R], for each row of logits [R, V].

    The classes that are seen [R, V] take the penalty, and those in banned [n] are out; ids that are
    no class are ignored. Without uniform, the result is the best class, the lowest of equals.
    Otherwise temperature, top_k, top_p and min_p apply in that order, as in transformers, and
    classes of equal score stay or go together. The result is then the lowest id at which the
    cumulative probability exceeds uniform [R], which is in [0, 1)."""

def scaled_matmul(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None = None, dtype: torch.dtype = ..., fast: bool = False) -> Tensor:
    """(a * a_scale) @ (b * b_scale).T + bias, in dtype, from what quantize gives.

    a is [..., K] and b is [N, K], both FP8 or both int8. A scale is [], or has its tensor's shape
    with a last size of 1. bias is [N], in dtype. fast lets FP8 tensor cores keep the whole sum in
    their own accumulators, which are narrower than float32."""

def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up. The two halves of one packed projection are read without a copy."""

def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of swiglu(gate, up), given dy, the gradient of its output."""

def swiglu_linear_backward(dy: Tensor, weight: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of swiglu(gate, up) @ weight.T by gate and up, and swiglu(gate, up) again.

    dy is [..., width], weight [width, inner], and gate and up are [..., inner]."""

def swiglu_recompute_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """swiglu_backward, and in the same pass swiglu(gate, up) again."""
