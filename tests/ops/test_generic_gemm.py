import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opforge
from opforge import ops
from support import TOOLS, cli, python, run
from support.docs import blocks

VENDOR = {"cpu": "vendor.aten", "cuda": "vendor.cuda"}
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def formula(a, b, bias, addend, trans_a, trans_b, alpha, beta, activation):
    """The definition, in float64 and without any of the functions that implementations use."""
    left, right = (a.mT if trans_a else a).double(), (b.mT if trans_b else b).double()
    x = alpha * torch.einsum("...k,kn->...n", left, right)
    x = x + (0 if addend is None else beta * addend.double())
    x = x + (0 if bias is None else bias.double())
    if activation == "gelu":
        return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x * (x > 0) if activation == "relu" else x


def operands(rows, depth, columns, dtype=torch.float32, device="cpu", trans=(False, False)):
    """Small binary fractions: their sums are exact, so no rounding moves one past ReLU's kink."""
    generator = torch.Generator().manual_seed(0)
    a = (*rows[:-1], depth, rows[-1]) if trans[0] else (*rows, depth)
    b = (columns, depth) if trans[1] else (depth, columns)
    return [
        (torch.randint(-2, 3, shape, generator=generator) / 4).to(device, dtype)
        for shape in (a, b, (columns,), (*rows, columns))
    ]


def check(kind, args, gradients=True):
    tensors = [arg.requires_grad_(gradients) for arg in args[:4] if arg is not None]
    with opforge.trace() as calls, opforge.policy(prefer=kind, strict=True):
        got, wanted = [ops.generic_gemm(*args)], [formula(*args)]
        if gradients:
            upstream = torch.linspace(-1, 1, got[0].numel()).view(got[0].shape).to(got[0])
            got += torch.autograd.grad(got[0], tensors, upstream)
            wanted += torch.autograd.grad(wanted[0], tensors, upstream.double())
    assert {call.impl.partition(".")[0] for call in calls} == {kind}
    for mine, exact in zip(got, wanted, strict=True):
        assert mine.shape == exact.shape
        limit = TOLERANCE[mine.dtype] * exact.abs().max()
        assert (mine.double() - exact).abs().max() <= limit, args[4:]


def check_every_combination(kind, dtype, device, all_rows=((8,), (2, 3, 8))):
    flags = (False, True)
    for rows, trans_a, trans_b, with_bias, with_addend, activation in itertools.product(
        all_rows, flags, flags, flags, flags, (None, "relu", "gelu")
    ):
        a, b, bias, addend = operands(rows, 16, 24, dtype, device, (trans_a, trans_b))
        optional = (bias if with_bias else None, addend if with_addend else None)
        check(kind, (a, b, *optional, trans_a, trans_b, 0.5, -2.0, activation))


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("kind", ["vendor", "reference"])
def test_every_combination_and_its_gradients_agree_with_float64(kind, dtype, device):
    check_every_combination(kind, dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_combination_in_triton(dtype):
    check_every_combination("portable", dtype, "cuda")


@pytest.mark.slow
def test_every_combination_in_tritons_interpreter():
    code = """
        import runpy, sys, torch
        tests = runpy.run_path(sys.argv[1])
        tests["check_every_combination"]("portable", torch.float32, "cpu", [(2, 8)])
        for rows, dtype in [((300,), torch.bfloat16), ((2, 33), torch.float16)]:
            args = (*tests["operands"](rows, 37, 70, dtype), False, False, 1.0, 1.0, "gelu")
            tests["check"]("portable", args, gradients=False)
        """
    python(code, __file__, env={"TRITON_INTERPRET": 1}, cwd=TOOLS.parent / "tests")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["vendor", "portable"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", [((1100,), 520, 392), ((3, 130), 257, 259), ((5,), 8192, 512)])
def test_sizes_that_take_many_tiles(kind, dtype, sizes):
    trans = len(sizes[0]) > 1, True
    args = (*operands(*sizes, dtype, "cuda", trans), *trans, 0.25, 1.0, "gelu")
    check(kind, args, gradients=kind == "vendor")


def test_float32_keeps_all_of_its_bits(device):
    a = torch.full((256, 256), 1 + 2**-20, device=device)  # TF32 would make it 1.
    for kind in ("vendor", "portable") if device == "cuda" else ("vendor",):
        with opforge.policy(prefer=kind, strict=True):
            assert torch.equal(ops.generic_gemm(a, torch.eye(256, device=device)), a)


def test_addend_is_not_read_when_beta_is_zero(device):
    a, b, _, addend = operands((8,), 8, 8, device=device)
    assert torch.equal(ops.generic_gemm(a, b, addend=addend.fill_(math.nan), beta=0.0), a @ b)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_reaches_the_output(activation, dtype, device):
    a, b, bias, _ = operands((16,), 16, 16, dtype, device)
    a[3, 5] = math.nan
    out = ops.generic_gemm(a, b, bias, activation=activation)
    assert out.isnan().sum(1).tolist() == [0] * 3 + [16] + [0] * 12


def test_second_derivatives():
    tensors = [each.requires_grad_() for each in operands((2,), 3, 2, torch.float64)]
    assert torch.autograd.gradgradcheck(
        lambda *tensors: ops.generic_gemm(*tensors, alpha=0.5, activation="gelu"), tensors
    )


def test_the_output_may_be_edited_in_place_before_the_backward_pass():
    a, b, *_ = operands((4,), 8, 8)
    ops.generic_gemm(a.requires_grad_(), b).mul_(2).sum().backward()
    assert torch.equal(a.grad, 2 * b.sum(1).expand_as(a))


def test_autocast_lowers_it_as_it_does_a_linear_layer(device):
    a, b, bias, _ = operands((8,), 16, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = ops.generic_gemm(a, b.requires_grad_(), bias)
    out.sum().backward()
    assert (out.dtype, b.grad.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(out.float(), a @ b + bias)


def test_one_graph_serves_every_number_of_rows():
    def layer(a, b, bias, addend):
        return ops.generic_gemm(a, b, bias, addend, activation="gelu")

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in [((2, 5), "default"), ((3, 7), "fail_on_recompile")]:
        tensors = [each.requires_grad_() for each in operands(rows, 16, 24)]
        with torch.compiler.set_stance(stance):
            got = torch.autograd.grad(compiled(*tensors).sum(), tensors)
        torch.testing.assert_close(got, torch.autograd.grad(layer(*tensors).sum(), tensors))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "silu"}, '"relu" or "gelu"'),
        ({"trans_b": True}, "agree on K"),
        ({"a": torch.ones(3), "trans_a": True}, r"a must be \[..., K, M\]"),
        ({"a": torch.ones(())}, "a must be"),
        ({"b": torch.ones(2, 3, 4)}, "b must be"),
        ({"bias": torch.ones(1, 4)}, r"bias must be \[N\]"),
        ({"addend": torch.ones(4)}, "addend must be"),
        ({"bias": torch.ones(4).half()}, "bias must have the dtype of a"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises(opforge.Error, match=message):
        ops.generic_gemm(**{"a": torch.ones(2, 3), "b": torch.ones(3, 4)} | change)


def test_threads_that_share_a_plan_keep_their_own_bias(device):
    a, b, bias, _ = operands((16,), 64, 64, torch.float16, device)

    def work(number):
        with torch.Stream(device) if device == "cuda" else torch.no_grad():
            own = bias + number
            outs = [ops.generic_gemm(a, b, own) for _ in range(200)]
            return bool((torch.stack(outs) == a @ b + own).all())

    assert opforge.which(ops.generic_gemm, a, b, bias).impl == VENDOR[device]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.gpu
def test_a_graph_captures_the_first_call_and_outlives_its_eviction():
    code = """
        import torch, opforge
        from opforge import ops
        a, b = (torch.randn(rows, 4096, device="cuda").half() / 8 for rows in (4, 256))
        bias = torch.randn(256, device="cuda").half()
        graph = torch.cuda.CUDAGraph()
        with opforge.trace() as calls, torch.cuda.graph(graph):
            out = ops.generic_gemm(a, b, bias, trans_b=True)
        assert calls[0].impl == "vendor.cuda"
        for rows in range(1, 20):
            ops.generic_gemm(b[:rows], b, bias + 1, trans_b=True)
        a.neg_()
        graph.replay()
        torch.testing.assert_close(out, torch.nn.functional.linear(a, b, bias), atol=1e-2, rtol=0)
        """
    python(code, env={"OPFORGE_PLAN_CACHE_SIZE": 2})


@pytest.mark.slow
def test_the_cuda_kernel_builds_against_the_wheel_and_loads(cache):
    wheel = TOOLS / "nvidia/nvidia/cu13"
    arguments = ("--platform", "cuda", "--arch", "sm_90", "--op", "generic_gemm", "--json")
    done = cli("build", *arguments, env={"CUBLASLT_HOME": wheel}, cwd=cache.parent)
    (target,) = json.loads(done.stdout)["targets"]
    report = run("ldd", "-r", target["path"], env={"LD_LIBRARY_PATH": None}).stdout
    (line,) = [line for line in report.splitlines() if "libcublasLt" in line]
    assert (wheel / "lib/libcublasLt.so.13").samefile(line.split()[2])
    assert "undefined symbol" not in report


def test_the_activations_gradient_follows_the_policy_for_the_product():
    a, b = torch.randn(3, 4, requires_grad=True), torch.randn(4, 5)

    with opforge.policy(per_op={"generic_gemm": "reference"}), opforge.trace() as calls:
        ops.generic_gemm(a, b, activation="gelu").sum().backward()

    ran = {call.op: call.impl for call in calls}
    assert ran["generic_gemm_activation_backward"] == "reference.torch"


def test_the_manuals_examples_run():
    for code in blocks("docs/operators/generic_gemm.md", "python"):
        exec(code, {})
