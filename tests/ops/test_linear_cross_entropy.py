import functools
import os
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy, linear
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opforge
from opforge import ops
from support import run
from support.docs import blocks
from support.library import loss_epilogue_at_any_size


def arguments(tokens, width, classes, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, width), torch.randn(classes, width) / width**0.5
    target = torch.randint(classes, (tokens,))
    target[::5] = -100
    leaves = (each.to(device, dtype).requires_grad_() for each in (hidden, weight))
    return *leaves, target.to(device)


def plain(hidden, weight, target, bias=None, scale=1, soft_cap=None, z_loss=0, **options):
    logits = linear(hidden, weight, bias).float() * scale
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    loss = cross_entropy(logits, target, **options)
    return loss + z_loss * logits[target != -100].logsumexp(1).square().mean() if z_loss else loss


def with_gradients(function, *args, **options):
    loss = function(*args, **options)
    upstream = torch.linspace(1, 3, loss.numel(), device=loss.device).view(loss.shape)
    leaves = [each for each in (*args, options.get("bias")) if getattr(each, "requires_grad", 0)]
    return loss, *torch.autograd.grad(loss, leaves, upstream)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_it_matches_cross_entropy_across_chunks(reduction, device):
    args = arguments(37, 16, 20001, device)
    got = with_gradients(ops.linear_cross_entropy, *args, reduction=reduction)
    assert_close(got, with_gradients(plain, *args, reduction=reduction), rtol=1e-4, atol=1e-5)


both_ways = pytest.mark.parametrize("precompute", ["none", "all"])
TERMS = {"scale": 1.7, "soft_cap": 2.5, "label_smoothing": 0.1, "z_loss": 0.01}


@pytest.mark.parametrize(
    "names", [*([name] for name in ["bias", *TERMS]), ["bias", *TERMS]], ids=str
)
@both_ways
def test_each_term_matches_pytorch_across_chunks(names, precompute, device):
    args = arguments(11, 16, 8300, device)
    terms = TERMS | {"bias": torch.randn(8300, device=device, requires_grad=True)}
    options = {name: terms[name] for name in names}

    with opforge.trace() as calls:
        got = with_gradients(ops.linear_cross_entropy, *args, precompute=precompute, **options)

    assert_close(got, with_gradients(plain, *args, **options), rtol=1e-4, atol=2e-7)
    in_triton = device != "cpu" or "TRITON_INTERPRET" in os.environ
    assert [call.impl for call in calls] == [
        "portable.triton" if in_triton else "portable.torch"
    ] * 2


@pytest.fixture
def epilogue_calls(monkeypatch):
    """Counts the chunks that skip the pass, at any size. Off Hopper the reference stands in."""
    monkeypatch.setattr(loss_epilogue_at_any_size(monkeypatch), "has_kernel", lambda *_: True)
    with opforge.trace() as calls:
        yield lambda: [each.op for each in calls].count("linear_cross_entropy_logits_backward")


@pytest.mark.parametrize(
    "term", [{"bias": ...}, {"scale": -1.0}, *({name: TERMS[name]} for name in list(TERMS)[1:])]
)
def test_a_term_that_the_epilogue_lacks_takes_the_pass(term, epilogue_calls):
    args = arguments(20, 32, 800, dtype=torch.bfloat16)
    term = {"bias": torch.randn(800).bfloat16()} if "bias" in term else term

    assert_close(ops.linear_cross_entropy(*args, **term), plain(*args, **term), rtol=1e-3, atol=0)
    assert epilogue_calls() == 0


@pytest.mark.parametrize("statistic", [{}, {"with_entropy": True}, {"with_accuracy": True}])
def test_log_probs_use_the_epilogue_unless_they_have_a_statistic(statistic, epilogue_calls):
    hidden, weight, _ = args = arguments(20, 32, 800, dtype=torch.bfloat16)

    total = ops.linear_log_probs(*args, reduction="sum", **statistic)[0]

    expected = with_gradients(plain, *args, reduction="sum")
    got = (-total, *torch.autograd.grad(-total, (hidden, weight)))
    assert_close(got, expected, rtol=2e-2, atol=2e-2)
    assert epilogue_calls() == (not statistic)


@pytest.mark.parametrize("scale", [0.5, 30.0])
@pytest.mark.parametrize("call", [("mean", "all"), ("sum", "all"), ("none", "hidden")])
def test_with_exponentials_from_the_epilogue(scale, call, device, epilogue_calls):
    hidden, weight, target = arguments(150, 32, 8000, device, torch.bfloat16)
    weight.requires_grad_(call[1] == "all")
    options = {"scale": scale, "reduction": call[0]}

    got = with_gradients(ops.linear_cross_entropy, hidden, weight, target, **options)

    assert epilogue_calls() == 3
    rounded = with_gradients(plain, hidden, weight, target, **options)
    exact = with_gradients(plain, hidden.float(), weight.float(), target, **options)
    assert_close(got[0], rounded[0], rtol=2e-3, atol=1e-2)
    for ours, theirs, right in zip(got[1:], rounded[1:], exact[1:], strict=True):
        roundings = 2**-9 * right.norm()  # Of the divided hidden states, and the target's slope.
        assert (ours - right).norm() < 1.25 * (theirs - right).norm() + roundings


@pytest.mark.parametrize("scale", [1.0, 30.0, -0.5])
def test_long_rows_with_no_term_but_a_z_loss(scale, device):
    args, options = arguments(7, 16, 70000, device), {"scale": scale, "z_loss": 0.01}
    args[2][1:3] = torch.tensor([0, 69999])

    got = with_gradients(ops.linear_cross_entropy, *args, **options)

    for ours, right in zip(got, with_gradients(plain, *args, **options), strict=True):
        assert (ours - right).norm() < 1e-4 * right.norm()


@pytest.mark.parametrize("trained", ["hidden", "weight", "bias"])
@pytest.mark.parametrize("precompute", ["none", "hidden", "all"])
def test_one_gradient_alone(trained, precompute, device):
    # In bfloat16, where the last chunk's logits are computed twice.
    hidden, weight, target = arguments(16, 8, 8200, device, torch.bfloat16)
    tensors = {"hidden": hidden, "weight": weight, "bias": torch.randn_like(weight[:, 0])}
    hidden, weight, bias = (t.detach().requires_grad_(n == trained) for n, t in tensors.items())

    options = TERMS | {"bias": bias, "precompute": precompute}
    _, got = with_gradients(ops.linear_cross_entropy, hidden, weight, target, **options)

    _, right = with_gradients(
        plain, hidden.float(), weight.float(), target, bias=bias.float(), **TERMS
    )
    assert (got - right).norm() < 0.02 * right.norm()


@pytest.mark.parametrize("allowed", [[0], [15000], [29999], [9000, 9001, 29000]], ids=str)
@both_ways
def test_whole_chunks_of_classes_may_be_masked(allowed, precompute, device):
    hidden, weight, target = arguments(3, 4, 30000, device)
    target[1:] = allowed[0]
    bias = torch.full((30000,), -torch.inf, device=device)
    bias[allowed] = 1
    options = {"bias": bias.requires_grad_(), "z_loss": 0.1}

    loss = functools.partial(ops.linear_cross_entropy, precompute=precompute)
    got = with_gradients(loss, hidden, weight, target, **options)

    assert_close(got, with_gradients(plain, hidden, weight, target, **options))
    assert all(each.isfinite().all() for each in got)


@pytest.mark.parametrize("precompute", ["none", "hidden"])
def test_the_only_class_that_a_weight_leaves_costs_nothing(precompute, device):
    weight = torch.full((30000, 1), -torch.inf, device=device)
    weight[20000] = 10
    hidden, target = torch.ones(2, 1, device=device), torch.tensor([20000, 5], device=device)

    losses = ops.linear_cross_entropy(
        hidden, weight, target, reduction="none", precompute=precompute
    )

    assert losses.tolist() == [0, torch.inf]


def test_a_wide_soft_cap_changes_nothing(device):
    args = arguments(9, 16, 300, device)
    got = with_gradients(ops.linear_cross_entropy, *args, soft_cap=1e6)
    assert_close(got, with_gradients(plain, *args))


@pytest.mark.slow
def test_the_triton_kernels_in_the_interpreter():
    chosen = "(z_loss or masked or only_class or wide_soft_cap or not_a_number or tie) and cpu"
    files = __file__, __file__.replace("cross_entropy", "log_probs")
    run(sys.executable, "-m", "pytest", *files, "-k", chosen, env={"TRITON_INTERPRET": 1})


@pytest.mark.parametrize(("tokens", "width"), [(16, 8), (9, 13), (1100, 8)])
@both_ways
def test_bfloat16_gradients_lose_nothing_to_chunks(tokens, width, precompute, device):
    # The float32 sum borrows rows of the weight's gradient, in the last two chunks, or is too big.
    hidden, weight, target = args = arguments(tokens, width, 8200, device, torch.bfloat16)
    exact = with_gradients(plain, hidden.float(), weight.float(), target)
    got = with_gradients(ops.linear_cross_entropy, *args, precompute=precompute)
    usual = with_gradients(plain, *args)
    for ours, theirs, right in zip(got, usual, exact, strict=True):
        assert (ours - right).norm() <= 1.2 * (theirs - right).norm() + 1e-5


@pytest.mark.parametrize("terms", [{}, TERMS], ids=["plain", "every term"])
@both_ways
def test_full_logits_never_exist(terms, precompute):
    args = arguments(64, 4, 100_000)
    options = terms and terms | {"bias": torch.randn(100_000, requires_grad=True)}
    with torch.profiler.profile(profile_memory=True) as profile:
        with_gradients(ops.linear_cross_entropy, *args, precompute=precompute, **options)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < 64 * 100_000 * 4 / 10


def products_of(run, classes, tokens, width):
    """How many products of the head's size the kernels really do."""
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    names = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    pairs = [e.input_shapes[names[e.name] :][:2] for e in profile.events() if e.name in names]
    return sum(rows * depth * b[1] for (rows, depth), b in pairs) / (classes * tokens * width)


@pytest.mark.parametrize(
    ("reduction", "frozen", "expected"),
    [("mean", False, 3), ("sum", True, 2), ("none", True, 2), ("none", False, 4)],
)
def test_a_trained_loss_takes_no_more_products_than_it_must(reduction, frozen, expected):
    hidden, weight, target = args = arguments(150, 8, 9000)
    weight.requires_grad_(not frozen)
    run = functools.partial(with_gradients, ops.linear_cross_entropy, *args, reduction=reduction)

    assert products_of(run, 9000, 150, 8) == expected
    assert_close(run(), with_gradients(plain, *args, reduction=reduction), rtol=1e-4, atol=1e-5)
    with torch.no_grad():
        evaluate = functools.partial(ops.linear_cross_entropy, hidden, weight, target)
        assert products_of(evaluate, 9000, 150, 8) == 1


@pytest.fixture(params=[False, True])
def fp16_accumulation(request):
    """With it, PyTorch refuses to write a float16 product in float32."""
    torch.backends.cuda.matmul.allow_fp16_accumulation = request.param
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


def test_float16_gradients_survive_under_a_loss_scale(fp16_accumulation, device):
    # Unscaled, each wrong class's gradient is 1 / (200 * 30000), which float16 barely holds.
    hidden, weight, target = args = arguments(200, 8, 30000, device, torch.float16)
    loss = ops.linear_cross_entropy(*args, precompute="all")

    got = torch.autograd.grad(loss * 2**16, (hidden, weight), retain_graph=True)

    wide = [each.detach().float().requires_grad_() for each in (hidden, weight)]
    right = torch.autograd.grad(plain(*wide, target) * 2**16, wide)
    untargeted = ~torch.isin(torch.arange(30000, device=device), target)
    for ours, exact in ((got[0], right[0]), (got[1][untargeted], right[1][untargeted])):
        assert (ours - exact).norm() < 2e-3 * exact.norm()
    # A scale that is too large must show, so that GradScaler lowers it.
    assert not torch.autograd.grad(loss * 2**30, weight)[0].isfinite().all()


def test_the_backward_pass_allocates_little_more_than_its_results():
    hidden, weight, _ = args = arguments(8, 16, 5000)
    loss = ops.linear_cross_entropy(*args)
    with torch.profiler.profile(profile_memory=True) as profile:
        loss.backward()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert weight.nbytes <= allocated < 1.1 * (weight.nbytes + hidden.nbytes)


def test_a_retained_graph_gives_each_pass_its_own_scale(device):
    hidden, weight, _ = args = arguments(9, 8, 50, device)
    loss = ops.linear_cross_entropy(*args, precompute="all")
    expected = torch.autograd.grad(plain(*args), (hidden, weight))
    for scale in (3.0, 0.0, -0.5):
        got = torch.autograd.grad(loss * scale, (hidden, weight), retain_graph=True)
        assert_close(got, [each * scale for each in expected])


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_loss_may_be_checkpointed(reentrant):
    hidden, weight, _ = args = arguments(9, 8, 50)
    loss = checkpoint(ops.linear_cross_entropy, *args, use_reentrant=reentrant)
    (loss * 3).backward()
    assert_close((hidden.grad, weight.grad), torch.autograd.grad(plain(*args) * 3, args[:2]))


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_cross_entropy_backward"])
def test_a_plugin_of_the_first_release_still_trains(name, monkeypatch):
    def forward(hidden, weight, target, ignore_index, reduction):
        return torch.ones(()), torch.ones(target.shape)

    def backward(dloss, hidden, weight, target, normaliser, ignore_index, reduction, frozen):
        return hidden * 2, weight * 2

    monkeypatch.setattr("opforge.runtime.registry.additions", [])
    opforge.register(name, "portable.old", backward if "backward" in name else forward)
    with opforge.policy(prefer="portable.old"), opforge.trace() as calls:
        ops.linear_cross_entropy(*arguments(2, 2, 2)).backward()
    assert [call.op for call in calls if call.impl == "portable.old"] == [name]


def test_a_logit_that_is_not_a_number_reaches_the_loss(device):
    hidden, weight, target = arguments(4, 8, 300, device)
    bias = torch.zeros(300, device=device)
    bias[299] = torch.nan
    assert ops.linear_cross_entropy(hidden, weight, target, bias=bias).isnan()
    weight = torch.cat([weight, torch.full_like(weight[:4], torch.nan)])
    assert ops.linear_cross_entropy(hidden, weight, target).isnan()


@both_ways
def test_with_every_target_ignored_the_gradients_are_zero(precompute, device):
    hidden, weight, target = arguments(4, 8, 9, device)
    args = hidden, weight, target.fill_(-100)
    loss, *gradients = with_gradients(ops.linear_cross_entropy, *args, precompute=precompute)
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("wrong", [-1, 9, 16, 2**40])
@pytest.mark.parametrize("precompute", ["none", "hidden"])
def test_a_target_out_of_range_is_never_silent(wrong, precompute, device):
    hidden, weight, target = arguments(4, 8, 9, device)
    target[2] = wrong
    if device == "cpu":
        with pytest.raises(opforge.Error, match=f"(?s)out of range.*0 to 8.*found: {wrong}"):
            ops.linear_cross_entropy(hidden, weight, target)
    else:
        options = {"reduction": "none", "precompute": precompute}
        losses = ops.linear_cross_entropy(hidden, weight, target, **options)
        assert losses.isnan().tolist() == [False, False, True, False]


def test_autocast_lowers_the_products_and_keeps_the_loss_in_float32(device):
    args = arguments(8, 16, 50, device)
    with torch.autocast(device, torch.bfloat16):
        got, expected = (with_gradients(each, *args) for each in (ops.linear_cross_entropy, plain))
    assert_close(got, expected, rtol=1e-2, atol=1e-3)


def test_second_derivatives():
    hidden, weight, target = arguments(3, 2, 4, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(ops.linear_cross_entropy, (hidden, weight, target))

    def with_terms(hidden, weight, bias):
        return ops.linear_cross_entropy(hidden, weight, target, bias=bias, **TERMS)

    bias = torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(with_terms, (hidden, weight, bias))


def test_every_term_compiles_whole_for_any_number_of_tokens(device):
    compiled = torch.compile(
        ops.linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True
    )
    options = TERMS | {"bias": torch.randn(50, device=device, requires_grad=True)}
    for tokens, stance in ((5, "default"), (12, "fail_on_recompile")):
        args = arguments(tokens, 8, 50, device)
        with torch.compiler.set_stance(stance):
            got = with_gradients(compiled, *args, **options)
        assert_close(got, with_gradients(plain, *args, **options))
    if device == "cpu":
        assert products_of(lambda: with_gradients(compiled, *args, **options), 50, 12, 8) < 3.2


@pytest.mark.gpu
@both_ways
def test_a_step_can_be_captured_in_a_graph(precompute):
    loss = functools.partial(ops.linear_cross_entropy, precompute=precompute)
    args = arguments(64, 32, 9000, "cuda", torch.bfloat16)
    with torch.cuda.stream(torch.cuda.Stream()):
        with_gradients(loss, *args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = with_gradients(loss, *args)
    args[2].random_(9000)
    graph.replay()
    assert_close(got, with_gradients(loss, *args))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduction": "average"}, 'reduction must be "mean", "sum" or "none"'),
        ({"bias": torch.zeros(8)}, r"bias must be \[classes\]"),
        ({"soft_cap": 0.0}, "soft_cap must be positive and finite"),
        ({"soft_cap": torch.inf}, "soft_cap must be positive and finite"),
        ({"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1"),
        ({"precompute": "weight"}, 'precompute must be "none", "hidden" or "all"'),
        ({"precompute": "all", "reduction": "none"}, "needs a reduction"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(opforge.Error, match=message):
        ops.linear_cross_entropy(*arguments(4, 8, 9), **options)


def test_the_manuals_example():
    names = {}
    for example in blocks("docs/operators/linear_cross_entropy.md", "python"):
        exec(example, names)
    assert names["weight"].grad.any()
