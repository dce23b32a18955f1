import importlib.util
import re
import subprocess
import sys
import threading

import mindspore as ms
import numpy as np
import pytest
from modes import as_numpy, close, every_mode, graph_mode, normal, run
from operators import TESTS, extras, library, probe, rms_norm, rms_norm_gradients, typed

import opforge
import opforge.mindspore
from opforge.frameworks import private
from opforge.frameworks.mindspore import compat


def test_torch_is_absent():
    assert importlib.util.find_spec("torch") is None


@pytest.mark.parametrize("mode", ["eager", "jit", "graph", "bytecode", "trace"])
def test_rms_norm_and_its_gradients(mode):
    x, weight, grad = normal(5, 33), normal(33), normal(5, 34)[:, 1:].copy()

    def loss(x, weight, grad):
        return (library.rms_norm(x, weight, eps=0.25) * grad).sum()

    def forward(x, weight):
        return library.rms_norm(x, weight)

    close(run(mode, forward, x, weight), rms_norm(x, weight))
    if mode in ("bytecode", "trace"):
        found = run("eager", ms.grad(ms.jit(loss, capture_mode=mode), (0, 1)), x, weight, grad)
    else:
        found = run(mode, ms.grad(loss, (0, 1)), x, weight, grad)
    for actual, expected in zip(found, rms_norm_gradients(x, weight, grad, 0.25), strict=True):
        close(actual, expected)


@every_mode
def test_a_network_trains(mode):
    class Norm(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.weight = ms.Parameter(ms.ops.ones(8), name="weight")

        def construct(self, x):
            return ((library.rms_norm(x, self.weight) - 3 * x) ** 2).mean()

    x = np.sign(normal(4, 8))
    network = Norm()
    optimiser = ms.nn.SGD(network.trainable_params(), 2.0)
    differentiate = ms.value_and_grad(network, None, optimiser.parameters)

    def step(x):
        loss, gradients = differentiate(x)
        optimiser(gradients)
        return loss

    for _ in range(2):
        run(mode, step, x)
    close(network.weight.asnumpy(), np.full(8, 2.5))


@every_mode
def test_shapes_and_dtypes_change_between_calls(mode):
    def forward(x, weight):
        return library.rms_norm(x, weight)

    for shape, dtype, tolerance in [
        ((3, 8), ms.float32, 1e-4),
        ((3, 8), ms.float16, 1e-2),
        ((3, 8), ms.bfloat16, 5e-2),
        ((2, 300, 1000), ms.float32, 1e-4),
        ((0, 8), ms.float32, 0),
    ]:
        x, weight = normal(*shape), normal(shape[-1])
        tensors = [ms.Tensor(each).astype(dtype) for each in (x, weight)]
        close(run(mode, forward, *tensors), rms_norm(x, weight), tolerance)


class OpenRows(ms.nn.Cell):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.set_inputs(*[ms.Tensor(shape=shape, dtype=ms.float32) for shape in shapes])

    def construct(self, x, y):
        return self.function(x, y)


def test_one_graph_serves_open_sizes_and_checks_each_call():
    def forward(x, weight):
        return library.rms_norm(x, weight)

    def both(x, weight):
        return library.rms_norm(x, weight, 0.25), ms.grad(forward, (0, 1))(x, weight)

    with graph_mode():
        network = OpenRows(both, [None, None], [None])
        for rows, columns in [(2, 8), (7, 5), (2, 8)]:
            x, weight = normal(rows, columns), normal(columns)
            out, gradients = as_numpy(network(ms.Tensor(x), ms.Tensor(weight)))
            close(out, rms_norm(x, weight, 0.25))
            for pair in zip(gradients, rms_norm_gradients(x, weight, 1, 1e-6), strict=True):
                close(*pair)
        assert len(network.compile_cache) == 1
        with pytest.raises(RuntimeError, match=r"weight must be \[hidden\]\n.*float32\[9\]"):
            as_numpy(network(ms.Tensor(normal(2, 8)), ms.Tensor(normal(9))))


def test_open_sizes_are_checked_even_if_the_results_are_fixed():
    with graph_mode():
        network = OpenRows(probe.reduce_rows, [3, None], [None])
        x = normal(3, 4)
        close(as_numpy(network(ms.Tensor(x), ms.ops.ones(3)))[0], x.sum(1) + 1)
        with pytest.raises(RuntimeError, match=r"bias must be \[rows\]"):
            as_numpy(network(ms.Tensor(x), ms.ops.ones(2)))


def test_open_sizes_reach_a_workspace_and_a_contract_that_branches():
    def chain(x, y):
        return probe.window_sum(extras.scaled_positives(x), 2), y

    with graph_mode():
        network = OpenRows(chain, [None], [None])
        for x in ([1, -1, 2, 3], [5, 6, 7, -1, -1, 8, 9]):
            x = np.float32(x)
            kept = 2 * x[x > 0]
            close(as_numpy(network(ms.Tensor(x), ms.Tensor(x)))[0], kept[1:] + kept[:-1])


@every_mode
def test_scalars_options_and_several_outputs(mode):
    x, bias = normal(4, 9), normal(4)

    def calls(x, bias, index):
        return (
            probe.reduce_rows(x),
            probe.reduce_rows(x, bias, "moyenne pondérée", negate=True, limit=0.25),
            probe.take(bias, index, [2, 3]),
            probe.take(bias, index, shape=(3, 2)),
        )

    index = np.int32([3, 0, 1, 1, 2, 3])
    plain, full, wide, tall = run(mode, calls, x, bias, index)
    close(plain[0], x.sum(1))
    close(full[0], np.minimum(-(x.mean(1) + bias), 0.25))
    assert plain[1].shape == () and plain[1].dtype == np.int64 and plain[1] == 36
    close(wide, bias[index].reshape(2, 3))
    close(tall, bias[index].reshape(3, 2))


@every_mode
def test_launch_only_values_arrive_exactly(mode):
    x = normal(6, dtype=np.float64)

    def calls(x):
        return extras.affine(x, x * 0, 0.1, [2**40, 3], "née"), extras.affine(x, x * 0, word="")

    full, plain = run(mode, calls, x)
    assert (full == 0.1 * x + (2**40 + 3 + 4)).all() and (plain == x).all()

    def scaled(x):
        return extras.affine(x, ms.ops.stop_gradient(x), 0.1)

    assert (run(mode, ms.grad(scaled), x) == 0.1).all()


def test_a_graph_takes_launch_only_numbers_as_variables():
    def scaled(x, scale):
        return extras.affine(x, ms.ops.stop_gradient(x), scale)

    compiled, x = ms.jit(ms.value_and_grad(scaled)), normal(6, dtype=np.float64)
    for scale in (0.5, 4.0):
        out, gradient = as_numpy(compiled(ms.Tensor(x), ms.mutable(scale)))
        close(out, scale * x + x)
        close(gradient, np.full(6, scale))

    def planned(x, eps):
        return library.rms_norm(x, x, eps)

    with pytest.raises(opforge.Error, match="in a graph, eps must be a constant float"):
        run("jit", planned, x, ms.mutable(0.5))


@every_mode
def test_an_argument_is_overwritten_in_order(mode):
    start, change = normal(4, 6), normal(4, 7)[:, 1:].copy()
    weight = ms.Parameter(ms.Tensor(start), name=f"weight_{mode}")

    def update(change):
        before = weight * 1
        probe.step(weight, change, 2)
        probe.step(weight, change, 2)
        return before, weight * 1

    before, after = run(mode, update, change)
    close(before, start)
    close(after, start - change)
    close(weight.asnumpy(), start - change)


def test_a_view_is_overwritten_or_refused():
    base = ms.ops.ones((2, 3))
    probe.step(base.view(6), ms.ops.ones(6), 2)
    close(as_numpy(base), np.full((2, 3), 0.5))
    for view in (base[0], base[1], base.swapaxes(0, 1)):
        with pytest.raises(opforge.Error, match="cannot write through such a view"):
            probe.step(view, ms.ops.ones(view.shape), 1)


@every_mode
def test_a_bounded_output_is_cut_and_a_saved_one_is_for_the_rule(mode):
    def forward(x):
        return extras.scaled_positives(x)

    x = np.float32([1, -2, 3, -4])
    close(run(mode, forward, x), [2, 6])
    close(run(mode, forward, -abs(x)), np.zeros(0))
    close(run(mode, ms.grad(forward), x), np.array([1, 1, 2, 2]) + 8 + 200)


@every_mode
def test_views_and_misaligned_memory(mode):
    def calls(x):
        return extras.aligned_copy(x[1:]), extras.aligned_copy(x.swapaxes(0, 1)[::2])

    x = normal(7, 5)
    offset, strided = run(mode, calls, x)
    close(offset, x[1:])
    close(strided, x.T[::2])
    memory = normal(40)
    for start in range(4):
        close(as_numpy(extras.aligned_copy(ms.from_numpy(memory[start:]))), memory[start:])


@every_mode
@pytest.mark.parametrize(
    ("weight", "eps", "message"),
    [
        (normal(9), 0.1, r"weight must be \[hidden\]\n.*x=float32\[2, 8\], weight=float32\[9\]"),
        (normal(8, dtype=np.float16), 0.1, "weight must have the dtype of x"),
        (np.ones(8, np.uint16), 0.1, r"weight must be float32 or .*\n.*uint16\[8\]"),
        (None, 0.1, "weight must be Tensor, not NoneType"),
        (normal(8), "small", "eps must be float, not str"),
    ],
)
def test_the_contract_refuses_bad_arguments(mode, weight, eps, message):
    def forward(x, weight):
        return library.rms_norm(x, weight, eps)

    with pytest.raises(opforge.Error, match=message):
        run(mode, forward, normal(2, 8), weight)


def test_a_repeated_call_tells_equal_looking_arguments_apart():
    x = ms.Tensor(normal(2, 3))
    for _ in range(2):
        close(as_numpy(probe.window_sum(x[0], 1)), normal(2, 3)[0])
        for zero in (0.0, -0.0):
            result, _ = probe.reduce_rows(abs(x), limit=zero)
            assert np.signbit(as_numpy(result)[0]) == np.signbit(zero)
    for wrong in (True, 1.0, [1], ms.Tensor(1)):
        with pytest.raises(opforge.Error, match="width must be int"):
            probe.window_sum(x[0], wrong)
    with pytest.raises(opforge.Error, match="x must be float32"):
        probe.window_sum(x[0].astype(ms.float64), 1)


@every_mode
def test_a_missing_rule_raises_only_if_its_gradient_is_wanted(mode):
    def forward(x, shift):
        return extras.affine(x, shift, 3.0)

    def no_rules(x):
        return probe.checked_sqrt(x)

    x = normal(4, dtype=np.float64)
    close(run(mode, ms.grad(forward, 0), x, x), np.full(4, 3.0))
    with pytest.raises(opforge.Error, match="affine has no backward rule for shift"):
        run(mode, ms.grad(forward, 1), x, x)
    with pytest.raises(opforge.Error, match="checked_sqrt has no backward rule for x"):
        run(mode, ms.grad(no_rules), abs(normal(4)))


def test_vmap_and_automatic_dynamic_shapes_log_no_error(capfd):
    def forward(x, weight):
        return library.rms_norm(x, weight)

    x, weight = normal(3, 2, 8), normal(8)
    close(run("eager", ms.vmap(forward, (0, None)), x, weight), rms_norm(x, weight))
    compiled = ms.jit(forward, dynamic=1)
    for x in (normal(rows, 8) for rows in (2, 3, 4)):
        close(run("eager", compiled, x, weight), rms_norm(x, weight))
    assert "[ERROR]" not in capfd.readouterr().err


def test_an_exported_graph_runs_only_where_its_library_is_loaded(tmp_path):
    class Norm(ms.nn.Cell):
        def construct(self, x):
            return library.rms_norm(x, x)

    x, file = normal(8), str(tmp_path / "norm.mindir")
    ms.export(Norm(), ms.Tensor(x), file_name=file, file_format="MINDIR")
    close(run("eager", ms.nn.GraphCell(ms.load(file)), x), rms_norm(x, x))
    code = f"import mindspore as ms; print(ms.nn.GraphCell(ms.load({file!r}))(ms.ops.ones(8)))"
    elsewhere = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert elsewhere.returncode == 1 and "comes from another process" in elsewhere.stderr


@every_mode
def test_a_dtype_is_an_argument(mode):
    x = np.float32([0.3, -1.7])

    def total(x):
        return typed.cast(x).sum()

    def calls(x):
        return typed.cast(x), typed.cast(x, dtype=ms.float32), ms.grad(total)(x)

    default, named, gradient = run(mode, calls, x)
    assert (default.dtype, named.dtype, gradient.dtype) == (np.float16, np.float32, np.float32)
    close(np.stack([default, named, gradient]), [x.astype(np.float16), x, [1, 1]], tolerance=0)


@every_mode
def test_a_list_of_floats_and_an_output_that_follows_its_input(mode):
    x = np.float32([[1, 2], [3, 4]])

    def calls(x):
        return extras.polynomial(x.T, (1.0, 0.0, 0.5)), extras.polynomial(x)

    given, default = run(mode, calls, x)

    close(given, x.T**2 + 0.5)
    close(default, 2 * x - 1)


@every_mode
def test_what_mindspore_cannot_carry_is_refused(mode):
    def turned(x):
        return extras.polynomial(x, (1.0,), True)

    def listed(x):
        return library.multi_tensor_l2norm([x, x])

    def seeded(x):
        return extras.noise(x)

    for function, message in (
        (turned, "results are contiguous"),
        (listed, "cannot be called from MindSpore"),
        (seeded, "seed that the framework must draw"),
    ):
        with pytest.raises(opforge.Error, match=message):
            run(mode, function, np.ones((2, 3), np.float32))


@pytest.mark.parametrize("path", compat.private.asked)
def test_without_any_one_private_name_calls_work_after_one_warning(path, monkeypatch, caplog):
    def all_but(owner, name):
        return getattr(owner, "absent" if name == re.split("[.:]", path)[-1] else name)

    for name in ("compat", "eager", "binding"):
        monkeypatch.delitem(sys.modules, f"{compat.__package__}.{name}")
        monkeypatch.delattr(sys.modules[compat.__package__], name)
    monkeypatch.setattr(private, "getattr", all_but, raising=False)
    fresh, x = opforge.mindspore.load(), normal(2, 8)

    with opforge.trace() as calls:
        out, gradient = run("eager", ms.value_and_grad(fresh.rms_norm), x, x[0])

    close(out, rms_norm(x, x[0]))
    close(gradient, rms_norm_gradients(x, x[0], 1, 1e-6)[0])
    assert calls[0].impl == "vendor.cpu"
    assert [path in message for message in caplog.messages] == [True]


def test_threads_call_at_once():
    x, results = normal(64, 2048), {}

    def work(number):
        weight = ms.Tensor(np.full(2048, number, np.float32))
        results[number] = [as_numpy(library.rms_norm(ms.Tensor(x), weight)) for _ in range(5)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(3):
        for result in results[number]:
            close(result, rms_norm(x, number))


def test_load_takes_a_package_or_its_name(monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "mindspore/project/src")
    for project in ("extras", importlib.import_module("extras")):
        loaded = opforge.mindspore.load(project)
        assert dir(loaded) == ["affine", "aligned_copy", "noise", "polynomial", "scaled_positives"]
        close(as_numpy(loaded.aligned_copy(ms.ops.ones(3))), np.ones(3))
    with pytest.raises(AttributeError, match="did you mean 'affine'"):
        _ = loaded.afine
    with pytest.raises(opforge.Error, match="threading is not an imported package"):
        opforge.mindspore.load(threading)


@every_mode
def test_a_failed_launch_shows_the_kernels_words(mode):
    def root(x):
        return probe.checked_sqrt(x)

    def overlong(x):
        return extras.scaled_positives(x, 1)

    x = abs(normal(500))
    with pytest.raises(RuntimeError, match=r"launch of vendor\.cpu: a value is negative"):
        run(mode, root, np.append(x, np.float32(-1)))
    with pytest.raises(RuntimeError, match="a length of 501 for an output of at most 500"):
        run(mode, overlong, x)
    close(run(mode, root, x), np.sqrt(x))
