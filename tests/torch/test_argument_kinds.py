"""Lists, optional and permuted outputs, state and seeds, on the operators of docs/arguments.md."""

import shutil

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opforge
from opforge import platforms
from opforge.project.model import open_project
from opforge.quality.subject import subjects
from opforge.quality.verify import verify
from support import edit, write
from support.docs import fences
from support.foreign import build_kernel
from support.verifying import add_operator, failures

PAGE = {info[1]: text for info, text in fences("docs/arguments.md") if info[1:]}
NAMES = ["blend", "row_max", "add_relu", "adapt", "dropout"]
close = torch.testing.assert_close


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    settings = '[project]\nname = "myops"\nversion = "0"\n[tool.opforge]\n'
    files = {"pyproject.toml": settings, "src/myops/__init__.py": "", **PAGE}
    return write(tmp_path_factory.mktemp("kinds"), files)


@pytest.fixture(scope="module")
def loaded(project):
    return opforge.load(project)


@pytest.fixture
def ops(loaded, fallbacks):
    return loaded


def image(device="cpu"):
    return torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)


def verified(project, name, device="cpu"):
    (subject,) = subjects(open_project(project), [name], torch.empty(0, device=device).device)
    return {result.impl: result for result in verify(subject)}


@pytest.mark.parametrize("name", NAMES)
def test_verify_passes(project, name, device):
    results = verified(project, name, device)

    assert [each.detail for each in results.values() if not (each.ok and each.calls)] == []
    assert f"vendor.{device}" in results or (device != "cpu" and name != "dropout")


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "finding"),
    [
        ("blend", "op.py", "in weights]", "in weights[::-1]]", "gradient of xs[0] is wrong"),
        ("row_max", "cpu.cc", "if (args.arg)", "if (args.arg && row)", "1 of 4 elements of arg"),
        (
            "add_relu",
            "cpu.cc",
            "args.y.same_layout(args.out)",
            "args.y.dense()",
            "mixed: out is wrong",
        ),
        ("adapt", "op.py", "grad * gain", "grad * gain * 0.9", "gradient of x is wrong"),
        ("dropout", "op.py", "(grad, p, seed)  #", "(grad, p)  #", "gradient of x is wrong"),
    ],
)
def test_verify_finds_a_planted_fault(project, tmp_path, name, file, old, new, finding):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    edit(tmp_path / "src/myops" / name / file, old, new)

    assert finding in verified(tmp_path, name)["vendor.cpu"].detail


def test_verify_watches_each_tensor_of_a_list(tmp_path):
    contract = """
        @operator(dtypes=[float32])
        def f(xs: Overwritten[list[Tensor]], ys: list[Tensor]) -> None: ...

        @f.samples
        def samples():
            yield {"xs": [normal(2, 3, 4)] * 2, "ys": [normal(2, 3, 4)] * 2}
    """
    right = "def f(xs, ys):\n    torch._foreach_add_(xs, ys)\n"
    flat = "lambda each: each.as_strided((24,), (1,))"
    add_operator(
        tmp_path,
        "f",
        contract,
        right,
        short="def f(xs, ys):\n    xs[0].add_(ys[0])\n",
        careless=right + "    ys[1].zero_()\n",
        flat=f"""
            def plan(xs, ys):
                dense = [(12, 4, 1), (12, 1, 3)]
                return None if all(each.strides in dense for each in (*xs, *ys)) else "has gaps"

            def f(xs, ys):
                torch._foreach_add_([*map({flat}, xs)], [*map({flat}, ys)])
        """,
    )

    found = failures(tmp_path)

    assert found.keys() == {"portable.short", "portable.careless", "portable.flat"}
    assert "xs[1] is wrong" in found["portable.short"]
    assert "changed ys[1]" in found["portable.careless"]
    assert "mixed: xs[0] is wrong" in found["portable.flat"]


def test_a_list_may_be_longer_than_the_abi_has_values(ops):
    xs = [torch.randn(3, 2).t() if i % 7 else torch.randn(2, 3) for i in range(300)]
    weights = torch.randn(300)
    expected = torch.stack(xs, dim=-1) @ weights

    close(ops.blend(xs, weights.tolist()), expected, atol=1e-4, rtol=0)
    close(ops.blend(tuple(xs[:2]), (1, 2)), xs[0] + 2 * xs[1])


def test_each_tensor_of_a_list_gets_its_own_gradient(ops):
    a, b, c = torch.randn(3, requires_grad=True), torch.randn(3), torch.randn(3, requires_grad=True)

    ops.blend([a, b, c, a], [1.0, 2.0, 3.0, 4.0]).sum().backward()

    close([a.grad, b.grad, c.grad], [torch.full((3,), 5.0), None, torch.full((3,), 3.0)])


@pytest.mark.parametrize(
    ("xs", "weights", "message"),
    [
        ([], [], "xs is empty, so the call has no device"),
        (torch.ones(1, 2), [1.0], r"xs must be list\[Tensor\], not Tensor"),
        ([torch.ones(2), None], [1.0, 1.0], r"xs\[1\] must be Tensor, not NoneType"),
        ([torch.ones(2), torch.ones(2).to_sparse()], [1.0, 1.0], r"xs\[1\] must be a dense tensor"),
        ([torch.ones(2), torch.ones(2).double()], [1.0, 1.0], "xs must be float32"),
        ([torch.ones(2), torch.ones(2, device="meta")], [1.0, 1.0], "on one device"),
        ([torch.ones(2)], ["1"], r"weights must be list\[float\], not list\[str\]"),
        ([torch.ones(2)] * 99, [], r"(?s)a number for each.*float32\[2\], and 95 more\]"),
    ],
)
def test_a_bad_list_says_what_is_wrong(ops, xs, weights, message):
    with pytest.raises(opforge.Error, match=message):
        ops.blend(xs, weights)


def test_a_list_that_does_not_lead_may_be_empty_or_absent(tmp_path):
    contract = """
        @operator(dtypes=[float32])
        def f(more: list[Tensor] | None, x: Tensor) -> Tensor | None:
            return x.like() if more is not None else None
    """
    add_operator(tmp_path, "f", contract, "")
    kernel = """
        #include "op.h"
        struct F {
          Status launch(const Args& args, const Context& context) const {
            if (bool(args.more) != bool(args.out)) return context.fail("they differ");
            if (args.out) *args.out.data<float>() = args.more.size();
            return ok;
          }
        };
        OPFORGE_KERNEL(F)
    """
    f, x = opforge.load(write(tmp_path, {"src/small/f/cpu.cc": kernel})).f, torch.ones(())

    for call in (f, torch.compile(f, backend="aot_eager", fullgraph=True)):
        assert (call([], x), call([x, x], x), call(None, x)) == (0, 2, None)


@pytest.mark.parametrize("prefer", ["vendor", "reference"])
def test_an_optional_output_comes_and_goes(ops, prefer):
    x = torch.randn(4, 9, requires_grad=True)

    with opforge.policy(prefer=prefer):
        (out, nothing), both = ops.row_max(x), ops.row_max(x, True)

    assert nothing is None
    close((out, *both), (x.amax(-1), *x.max(-1)))
    close(torch.autograd.grad(out.sum(), x), torch.autograd.grad(x.amax(-1).sum(), x))


def test_a_rule_gets_none_for_an_absent_output_and_its_gradient(tmp_path):
    contract = """
        @operator(dtypes=[float32], outputs=("twice", "square"))
        def f(x: Tensor, both: bool) -> tuple[Tensor, Tensor | None]:
            return x.like(), x.like() if both else None

        @f.backward("x")
        def gradient(grad_twice, grad_square, square, x):
            assert (square is None) == (grad_square is None)
            return 2 * grad_twice + (0 if square is None else 2 * x * grad_square)
    """
    reference = "def f(x, both):\n    return 2 * x, x * x if both else None"
    f = opforge.load(add_operator(tmp_path, "f", contract, reference)).f
    x = torch.tensor(3.0, requires_grad=True)

    assert torch.autograd.grad(f(x, False)[0], x)[0] == 2
    assert torch.autograd.grad(sum(f(x, True)), x)[0] == 8


@pytest.mark.parametrize("prefer", ["vendor", "reference"])
@pytest.mark.parametrize("y_format", [torch.channels_last, torch.contiguous_format])
def test_an_output_keeps_the_memory_format_whatever_runs(ops, prefer, y_format):
    x, y = image(), image().contiguous(memory_format=y_format)

    with opforge.policy(prefer=prefer):
        close(ops.add_relu(x, y), (x + y).relu(), check_stride=True)
        assert ops.add_relu(x.contiguous(), y).is_contiguous()
        assert ops.add_relu(x[..., ::2], y[..., ::2]).stride() == (36, 1, 9, 3)


def test_a_plan_that_asks_for_impossible_copies_fails(tmp_path):
    contract = "@operator(dtypes=[float32])\ndef f(x: Tensor, model: Tensor) -> Tensor: return x"
    kernel = """
        #include "op.h"
        struct Undecided {
          static constexpr bool strided = true;
          Status plan(const Args& args, Plan& plan) {
            return args.x.contiguous() ? plan.copy_like(args.x, args.model) : plan.copy(args.x);
          }
          Status launch(const Args&, const Context&) const { return ok; }
        };
        OPFORGE_KERNEL(Undecided)
    """
    add_operator(tmp_path, "f", contract, "")
    f = opforge.load(write(tmp_path, {"src/small/f/cpu.cc": kernel})).f

    with pytest.raises(opforge.Error, match="keeps asking for copies"):
        f(image(), image())
    with pytest.raises(opforge.Error, match="as many axes as the copy"):
        f(image(), torch.ones(3))


def test_state_lists_and_an_absent_output_compile_together(tmp_path):
    contract = """
        @operator(dtypes=[float32])
        def f(x: Tensor, sums: Overwritten[list[Tensor]] | None) -> tuple[Tensor, Tensor | None]:
            return x.like(), x.like() if sums is None else None
    """
    reference = """
        def f(x, sums):
            for total in sums or ():
                total.add_(x.detach())
            return (x * sums[0], None) if sums else (x * 2, x * 3)
    """
    f = opforge.load(add_operator(tmp_path, "f", contract, reference)).f
    both = torch.compile(
        lambda x, sums: f(x, sums) + f(x, None), backend="aot_eager", fullgraph=True
    )
    x, sums = torch.tensor(3.0, requires_grad=True), [torch.tensor(1.0), torch.tensor(2.0)]

    first, nothing, second, third = both(x, sums)

    assert (first, nothing, second, third, sums) == (12, None, 6, 9, [4, 5])
    assert torch.autograd.grad(first + second + third, x)[0] == 9


def test_a_kernel_that_takes_no_strides_still_gives_a_permuted_output(tmp_path):
    contract = """
        @operator(dtypes=[float32], permuted="out")
        def f(x: Tensor) -> Tensor:
            return x.like(dim_order=(0, 2, 3, 1))
    """
    add_operator(
        tmp_path, "f", contract, "", flat="def launch(x, out): out.view(-1).copy_(x.view(-1))"
    )
    x = image()

    close(opforge.load(tmp_path).f(x.contiguous()), x, check_stride=True)


def test_gradients_flow_beside_a_state_that_goes_on_changing(ops):
    x, gain = torch.randn(5, requires_grad=True), torch.randn(5)
    first = gain.clone()
    second = first.lerp(x.detach(), 0.1)

    (ops.adapt(x, gain) + ops.adapt(x, gain)).sum().backward()

    close((x.grad, gain), (first + second, second.lerp(x.detach(), 0.1)))
    assert not gain.requires_grad
    with pytest.raises(opforge.Error, match="gain is overwritten, so it has no gradient"):
        ops.adapt(x, gain.requires_grad_())


def test_a_compiled_backward_pass_sees_the_state_as_it_was(ops):
    x, gain = torch.randn(5, requires_grad=True), torch.randn(5)
    before = gain.clone()

    torch.compile(ops.adapt, backend="aot_eager", fullgraph=True)(x, gain).sum().backward()

    close((x.grad, gain), (before, before.lerp(x.detach(), 0.1)))


def test_the_reference_gives_the_gradient_beside_a_state_only_if_it_detaches(tmp_path):
    contract = """
        @operator(dtypes=[float32])
        def f(x: Tensor, totals: Overwritten[list[Tensor]], detach: bool) -> Tensor:
            return x.like()
    """
    reference = """
        def f(x, totals, detach):
            totals[0].add_(x.detach() if detach else x)
            return x * totals[0]
    """
    f = opforge.load(add_operator(tmp_path, "f", contract, reference)).f
    x, total = torch.tensor(3.0, requires_grad=True), torch.tensor(1.0)
    out = f(x, [total], True)

    assert [torch.autograd.grad(out, x, retain_graph=True)[0] for _ in range(2)] == [4, 4]
    assert total == 4
    with pytest.raises(opforge.Error, match="a gradient through totals would be lost"):
        f(x, [total], False).backward()


def test_philox_gives_the_published_numbers():
    # Random123's known answers for Philox4x32-10, of which a float keeps the upper 24 bits.
    zeros = opforge.philox_uniform(torch.zeros(2, dtype=torch.int64), (4,))

    assert (zeros * 2**24).long().tolist() == [0x6627E8, 0xE169C5, 0xBC57AC, 0x9B00DB]


@pytest.mark.slow
def test_philox_compiles_for_a_gpu(project):
    folder = open_project(project).operator("dropout")

    assert build_kernel(folder, platforms.get("cuda"), ["sm_90"]).is_file()


def test_random_numbers_follow_the_generator(ops, device):
    x = torch.ones(4096, device=device)

    def two_calls(seed):
        torch.manual_seed(seed)
        return ops.dropout(x, 0.25), ops.dropout(x, 0.25)

    first, second = two_calls(1)

    close(two_calls(1), (first, second))
    assert not torch.equal(first, second) and not torch.equal(first, two_calls(2)[0])
    assert 0.22 < (first == 0).float().mean() < 0.28
    with pytest.raises(opforge.Error, match="seed must hold a seed and an offset"):
        ops.dropout(x, 0.25, torch.zeros(1, dtype=torch.int64, device=device))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_mask(ops, device, reentrant):
    x = torch.ones(256, device=device, requires_grad=True)

    out = checkpoint(lambda x: ops.dropout(x, 0.5) * x, x, use_reentrant=reentrant)
    torch.rand(3, device=device)
    out.sum().backward()

    close(x.grad, 2 * out)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_what_an_eager_call_would(ops):
    x, graph = torch.ones(4096, device="cuda"), torch.cuda.CUDAGraph()
    torch.manual_seed(5)
    eager = [ops.dropout(x, 0.5) for _ in range(3)]
    with torch.cuda.graph(graph):
        out = ops.dropout(x, 0.5)

    torch.manual_seed(5)
    replayed = [(graph.replay(), out.clone())[1] for _ in range(3)]

    close(replayed, eager)
    assert not torch.equal(replayed[0], replayed[1])


def test_asking_what_would_run_leaves_the_generator_alone(ops, device):
    x = torch.ones(4, device=device)
    torch.manual_seed(1)
    expected = torch.rand(4, device=device)
    torch.manual_seed(1)

    assert opforge.which(ops.dropout, x, 0.5).impl == f"vendor.{device}"
    close(torch.rand(4, device=device), expected)


def test_autocast_and_torch_func_reach_into_a_list(ops):
    x, y = torch.randn(3), torch.randn(3).bfloat16()

    with torch.autocast("cpu"):
        close(ops.blend([x, y], [1.0, 2.0]), x + 2 * y.float())
    close(torch.func.grad(lambda x: ops.blend([x, x], [1.0, 2.0]).sum())(x), torch.full((3,), 3.0))
    close(torch.func.jvp(lambda x: ops.blend([x, x], [1.0, 2.0]), (x,), (x,))[1], 3 * x)


@pytest.mark.parametrize("how", ["export", "fx"])
def test_a_captured_program_draws_its_own_seeds(ops, how):
    class Model(torch.nn.Module):
        def forward(self, x):
            return ops.row_max(ops.dropout(ops.blend([x, x], [1.0, 2.0]), 0.5))[0]

    x = torch.ones(256, 1)
    if how == "export":
        program = torch.export.export(Model(), (x,)).module()
    else:
        program = torch.fx.symbolic_trace(Model())

    assert set(program(x).tolist()) == {0, 6} and not torch.equal(program(x), program(x))


def test_vmap(ops):
    x, y = torch.randn(3, 4, 9), torch.randn(4, 9)
    ones = torch.ones(2, 64)

    close(torch.vmap(lambda x: ops.blend([y, x], [1.0, 2.0]))(x), y + 2 * x)
    close(torch.vmap(lambda x: ops.row_max(x)[0])(x), x.amax(-1))
    assert torch.equal(*torch.vmap(ops.dropout, randomness="same")(ones, p=0.5))
    assert not torch.equal(*torch.vmap(ops.dropout, randomness="different")(ones, p=0.5))


def test_opcheck(ops):
    x, seed = image().requires_grad_(), torch.tensor([1, 2])
    calls = {
        "blend": ([x, image()], [1.0, 2.0]),
        "row_max": (x, False),
        "add_relu": (x, image()),
        "adapt": (x, image()),
        "dropout": (x, 0.5, seed),
    }
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")

    for name, args in calls.items():
        torch.library.opcheck(registered(getattr(ops, name)), args, test_utils=checks)


def registered(function):
    return function._opforge_binding._op


@pytest.mark.slow
def test_all_of_them_compile_as_one_graph(ops, device):
    def model(x, y, gain):
        mixed = ops.add_relu(ops.blend([x, y], [0.5, 2.0]).to(memory_format=torch.channels_last), y)
        (plain, nothing), (_, arg) = ops.row_max(ops.adapt(x, gain)), ops.row_max(y, True)
        return mixed, mixed.flatten() * 2, plain, nothing, arg

    def outcome(function, x, y, gain):
        x, gain = x.clone().requires_grad_(), gain.clone()
        results = function(x, y, gain)
        return results, gain, torch.autograd.grad(results[1].sum() + results[2].sum(), x)

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for shape in ((2, 3, 4, 5), (6, 7, 8, 9)):
        args = [torch.randn(shape, device=device) for _ in range(3)]
        with torch._dynamo.config.patch(error_on_recompile=shape[0] == 6):
            got = outcome(compiled, *args)
        close(got, outcome(model, *args))
        assert got[0][0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.slow
def test_compiled_random_calls_differ_repeat_and_keep_their_masks(ops, device):
    @torch.compile(fullgraph=True)
    def twice(x):
        again = checkpoint(lambda x: ops.dropout(x, 0.5), x, use_reentrant=False)
        return ops.dropout(x, 0.5), ops.dropout(x, 0.5), again

    x = torch.ones(256, device=device, requires_grad=True)
    torch.manual_seed(3)
    first, second = twice(x), twice(x)
    torch.manual_seed(3)

    close(twice(x), first)
    assert len({tuple(out.tolist()) for out in (*first, *second)}) == 6
    close(torch.autograd.grad(sum(first).sum(), x)[0], sum(first))
