"""Modules of a user's own: the ways to write each pattern, and things that only resemble one."""

import copy
import functools
import gc
import math
import re
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import opforge

WIDTH = 16


def module_of(forward):
    module = type("Norm", (nn.Module,), {"forward": forward})()
    torch.manual_seed(0)
    module.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)
    module.bias = nn.Parameter(torch.rand(WIDTH))
    module.eps = 0.1
    module.gate, module.up, module.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
    module.act = nn.GELU()
    return module


def both(forward, *inputs, dtype=torch.float32):
    """The operators that ran, after checking the results and their dtypes. Also the report."""
    stock = module_of(forward).to(dtype)
    fast = copy.deepcopy(stock)
    report = opforge.accelerate(fast)
    inputs = [each.to(dtype) for each in inputs or [torch.randn(2, 5, WIDTH) * 3]]
    with opforge.trace() as calls:
        got = fast(*[each.clone() for each in inputs])
    tolerance = 1e-5 if dtype is torch.float32 else 0.1
    assert_close(got, stock(*inputs), rtol=tolerance, atol=tolerance)
    return [call.op for call in calls], report


def scale(x, eps):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def by_hand(self, x):
    wide = x.float()
    centred = wide - wide.mean(-1, keepdim=True)
    spread = torch.sqrt(centred.square().mean(-1, keepdim=True) + self.eps)
    return (centred / spread * self.weight + self.bias).to(x.dtype)


def packed(self, x):
    gate, up = torch.cat((self.gate(x), self.up(x)), -1).chunk(2, dim=-1)
    return self.down(up * F.silu(gate))


def optional_residual(self, x, residual=None):
    if residual is not None:
        x = x + residual
    return x * scale(x, self.eps) * self.weight


MATCHES = [
    ("rms_norm", lambda self, x: self.weight * (x.float() * scale(x.float(), self.eps)).type_as(x)),
    ("rms_norm", lambda self, x: x.float() * scale(x.float(), 1e-3) * (self.weight + 1)),
    ("rms_norm", lambda self, x: x / (self.eps + (x * x).mean(dim=-1, keepdim=True)).sqrt()),
    ("rms_norm", lambda self, x: F.rms_norm(x, (WIDTH,), self.weight, 1e-5)),
    ("rms_norm", lambda self, x: (x * scale(x, self.eps) * self.weight).clamp(-1, 1) + self.bias),
    ("rms_norm", optional_residual),
    ("layer_norm", lambda self, x: F.layer_norm(x, [WIDTH], self.weight, self.bias)),
    ("layer_norm", by_hand),
    ("swiglu", lambda self, x: self.down(F.silu(self.gate(x)) * self.up(x))),
    ("swiglu", lambda self, x: x * torch.sigmoid(x) * x.cos()),
    ("swiglu", packed),
    ("geglu", lambda self, x: self.down(self.act(self.gate(x)) * self.up(x))),
    ("geglu", lambda self, x: gelu(self.gate(x)) * self.up(x)),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("operator", "forward"), MATCHES)
def test_a_pattern_is_found_however_it_is_written(operator, forward, dtype):
    ran, report = both(forward, dtype=dtype)
    assert ran == [operator]
    assert report.replaced == {"": (operator,)}


def test_a_function_that_has_no_source_file():
    scope = {"scale": scale}
    exec("def forward(self, x): return x * scale(x, self.eps) * self.weight", scope)
    assert both(scope["forward"])[0] == ["rms_norm"]


def test_parameters_with_the_names_of_builtins():
    def forward(self, slice, type=None):
        return (slice * scale(slice, self.eps))[..., :4]

    assert both(forward)[0] == ["rms_norm"]
    assert not both(lambda self, _v0: _v0 * scale(_v0, self.eps))[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_modules_that_are_not_python_are_passed_over():
    model = nn.Sequential(torch.jit.trace(nn.ReLU(), torch.ones(1)), nn.LayerNorm(WIDTH))
    assert opforge.accelerate(model).replaced == {"1": ("layer_norm",)}


def test_both_ways_of_an_optional_argument():
    assert both(optional_residual, torch.randn(3, WIDTH), torch.randn(3, WIDTH))[0] == ["rms_norm"]


def for_long_sequences(self, x):
    return x * scale(x, 1.0 if x.shape[1] > 4096 else self.eps)


def by_dtype(self, x):
    return x * scale(x, 1.0 if x.dtype is torch.float16 else self.eps)


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * scale(x, self.eps)


def collecting(self, x, seen=[]):  # noqa: B006
    seen.append(x)
    return x * scale(x, self.eps)


def catching(self, x):
    try:
        return x * scale(x, self.eps)
    except RuntimeError:
        return x


def overwriting(self, x):
    factor = scale(x, self.eps)
    x.add_(1)
    return x * factor


def overwriting_its_input(self, x):
    x *= scale(x, self.eps)
    return x


LOOK_ALIKES = [
    (for_long_sequences, "decides what to do by a tensor's shape"),
    (by_dtype, "compares objects with `is`"),
    (counting, "sets the attribute calls"),
    (collecting, r"uses \.append"),
    (catching, "has a try or with block"),
    (lambda self, x: x * scale(x, 0.1 if hasattr(x, "to") else 1), "asks which attributes"),
    (lambda self, x, **k: x * scale(x, dict({"eps": 0.1}, **k)["eps"]), "calls dict"),
    (overwriting, "computes nothing"),
    (overwriting_its_input, "computes nothing"),
    (lambda self, x: x * scale(x.clamp(max=1e4), self.eps), "computes nothing"),
    (lambda self, x: x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 0.1), "computes nothing"),
    (lambda self, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 0.1), "computes nothing"),
    (lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1), "computes nothing"),
    (lambda self, x: x * scale(x, self.eps).to(torch.int32), "computes nothing"),
    (lambda self, x: F.silu(self.gate(x)).clamp(max=7) * self.up(x), "computes nothing"),
    (lambda self, x: x * torch.sigmoid(1.702 * x) * self.up(x), "computes nothing"),
    (lambda self, x: F.silu(x, inplace=True) * x, "computes nothing"),
]


@pytest.mark.parametrize(("forward", "reason"), LOOK_ALIKES)
def test_what_cannot_be_proved_is_left_with_a_reason(forward, reason):
    ran, report = both(forward)
    assert not ran
    assert re.search(reason, report.left[""])


def test_proving_runs_none_of_the_modules_side_effects():
    seen = []
    module = module_of(lambda self, x: seen.append(x) or print(x) or x * scale(x, self.eps))
    assert not opforge.accelerate(module).replaced
    assert not seen


def test_tensors_that_do_not_suit_the_operator_run_the_modules_own_code():
    ran, report = both(MATCHES[0][1], torch.randn(3, 1))  # The weight broadcasts over x.
    assert not ran
    assert "a call ran its own code" in report.bypassed[""]


def test_a_result_keeps_the_order_of_its_input_in_memory():
    def forward(self, x):
        heads = x.view(2, 5, 3, WIDTH).transpose(1, 2)
        return (heads * scale(heads, self.eps) * self.weight).transpose(1, 2).view(2, 5, -1)

    assert both(forward, torch.randn(2, 5, 3 * WIDTH))[0] == ["rms_norm"]


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3), (0, 1, 3, 2), (2, 0, 1, 3)])
@pytest.mark.parametrize(
    "forward", [MATCHES[0][1], MATCHES[3][1], MATCHES[6][1], by_hand, MATCHES[9][1]]
)
def test_a_result_has_the_strides_of_the_modules_own(forward, order):
    module, x = module_of(forward), torch.randn(2, 3, WIDTH, WIDTH).permute(order)
    expected = module(x)
    opforge.accelerate(module)
    assert_close(module(x), expected, check_stride=True, rtol=1e-4, atol=1e-4)


def test_numbers_that_are_updated_keep_their_aliases():
    def forward(self, x):
        start = end = x.shape[0]
        end += x.shape[1]
        return (x * scale(x, self.eps))[..., start:end]

    assert both(forward)[0] == ["rms_norm"]


class Noting(nn.Module):
    """As a router leaves its balancing loss for its parent to add."""

    def forward(self, x):
        self.note = x.sum()
        return x


def adding_the_note(self, x):
    return self.child(x * scale(x, self.eps)) + self.child.note


def adding_any_note(self, x):
    result = self.child(x * scale(x, self.eps))
    return result if self.child.note is None else result + self.child.note


@pytest.mark.parametrize(("forward", "blank"), [(adding_the_note, 0.0), (adding_any_note, None)])
def test_what_a_child_sets_during_the_call_is_seen(forward, blank):
    module, x = module_of(forward), torch.randn(3, WIDTH)
    module.child = Noting()
    expected = module(x)
    module.child.note = blank
    opforge.accelerate(module)
    for _ in range(2):
        assert_close(module(x), expected)
        module.child.note = blank


def normalised(x):
    return x * scale(x, 0.1)


def test_a_forward_that_is_not_traced_keeps_its_real_globals():
    def forward(self, x):
        globals()["FACTOR"] = x.shape[0]
        return normalised(x) * FACTOR  # noqa: F821

    assert both(forward)[0] == ["rms_norm"]
    gc.collect()
    assert not [name for name in globals() if name.startswith("_opforge")]


def test_a_function_whose_identity_matters_is_not_replaced():
    def forward(self, x, chosen=normalised):
        return normalised(x) * (2 if chosen is normalised else 1)

    assert not both(forward)[0]


def test_torch_jit_trace_records_the_modules_own_code():
    module, x = module_of(MATCHES[8][1]), torch.randn(3, WIDTH)
    opforge.accelerate(module)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert_close(torch.jit.trace(module, x)(x), module(x))
    assert not [each for each in seen if each.category is torch.jit.TracerWarning]


def turn_halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def turn_neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def by_turn(turn, x, cos, sin):
    return x * cos + turn(x) * sin


def by_pairs(x, cos, sin):
    a, b = x[..., 0::2], x[..., 1::2]
    cos, sin = cos[..., : WIDTH // 2], sin[..., : WIDTH // 2]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


def first_half_only(x, cos, sin):
    return torch.cat((by_turn(turn_halves, x[..., :8], cos[..., :8], sin[..., :8]), x[..., 8:]), -1)


@pytest.mark.parametrize(
    ("heads", "table"),
    [((2, 3, 5), (5,)), ((2, 3, 5), (2, 1, 5)), ((2, 5, 3), (5, 1)), ((5, 3), (5, 1))],
)
@pytest.mark.parametrize(
    "rotate",
    [
        functools.partial(by_turn, turn_halves),
        functools.partial(by_turn, turn_neighbours),
        by_pairs,
        first_half_only,
    ],
)
def test_rotary_embeddings(rotate, heads, table):
    inputs = [torch.randn(*shape, WIDTH) for shape in (heads, heads, table, table)]
    ran, _ = both(lambda self, q, k, cos, sin: [rotate(x, cos, sin) for x in (q, k)], *inputs)
    assert ran and set(ran) == {"rope"}


def test_a_rotation_the_other_way_is_not_rope():
    def forward(self, x, cos, sin):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([second, -first], -1) * sin

    assert not both(forward, *torch.randn(3, 2, 3, 5, WIDTH))[0]


def test_tables_that_differ_by_head_run_the_modules_own_code():
    inputs = torch.randn(3, 2, 3, 5, WIDTH)
    assert not both(lambda self, x, cos, sin: by_turn(turn_halves, x, cos, sin), *inputs)[0]


def softmax_first(self, x):
    weights, ids = self.gate(x).softmax(-1).topk(3)
    return weights / weights.sum(-1, keepdim=True) * 2.5, ids


def softmax_last(self, x):
    best = torch.topk(self.gate(x), k=3, dim=-1)
    return F.softmax(best.values, dim=-1), best.indices


def biased_sigmoid(self, x):
    scores = self.gate(x).sigmoid()
    ids = (scores + self.bias).topk(3)[1]
    return scores.gather(-1, ids), ids


def softmax_over_tokens(self, x):
    weights, ids = self.gate(x).softmax(1).topk(3)
    return weights, ids


@pytest.mark.parametrize("forward", [softmax_first, softmax_last, biased_sigmoid])
def test_routers(forward):
    assert both(forward)[0] == ["moe_topk"]


def test_a_softmax_over_another_axis_is_no_router():
    assert not both(softmax_over_tokens)[0]
