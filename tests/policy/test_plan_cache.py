import ctypes
import shutil
import sysconfig

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opforge
from opforge import ops
from opforge.runtime import _caller
from support import PROBE, REPOSITORY, python, run


@pytest.fixture(scope="module", autouse=True)
def restore_capacity():
    capacity = opforge.cache_info().capacity
    yield
    _caller.resize_cache(capacity)


def test_it_keeps_the_most_recently_used():
    _caller.resize_cache(2)
    a, b, c = (torch.ones(size) for size in (1, 2, 3))
    before = opforge.cache_info()

    for x in (a, b, a, c, a, b):
        ops.rms_norm(x, x)

    assert opforge.cache_info() == (before.hits + 2, before.misses + 4, 2, 2)


def test_entering_and_leaving_a_block_throws_nothing_away():
    _caller.resize_cache(8)
    x, before = torch.ones(4), opforge.cache_info()

    for _ in range(3):
        ops.rms_norm(x, x)
        with opforge.policy(prefer="reference"):
            ops.rms_norm(x, x)

    assert opforge.cache_info().misses == before.misses + 2


calls = st.fixed_dictionaries(
    {
        "op": st.sampled_from(["rms_norm", "window_sum", "reduce_rows", "take"]),
        "shape": st.sampled_from([(1, 16), (2, 16), (16, 2), (2, 13), (0, 16)]),
        "strides": st.sampled_from([(16, 1), (32, 1), (1, 16), (32, 2), (0, 1)]),
        "offset": st.sampled_from([0, 1, 16]),
        "dtype": st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
        "number": st.sampled_from([1, 2, 13]),
        "flag": st.booleans(),
        "policy": st.sampled_from([{}, {"prefer": "reference"}, {"deny": "cpu"}, {"strict": True}]),
    }
)


@st.composite
def near_misses(draw):
    """Calls that each differ from the last in one way, which is how a key's gaps show."""
    sequence = [draw(calls)]
    for _ in range(draw(st.integers(1, 10))):
        name = draw(st.sampled_from(sorted(sequence[0])))
        sequence.append(sequence[-1] | {name: draw(calls)[name]})
    return sequence


MEMORY = torch.randn(600, generator=torch.Generator().manual_seed(0))


def outcome(probe, op, shape, strides, offset, dtype, number, flag, policy):
    x = MEMORY.to(dtype).as_strided(shape, strides, offset)
    row = MEMORY.to(dtype).as_strided(shape[1:], strides[1:], offset)
    call = {
        "rms_norm": lambda: ops.rms_norm(x, row, number / 8),
        "window_sum": lambda: probe.window_sum(row, number),
        "reduce_rows": lambda: probe.reduce_rows(
            x, x[:, 0] if flag else None, "sum" if number == 1 else "mean", negate=number == 2
        )[0],
        "take": lambda: probe.take(
            row, torch.tensor([1, 0]).int(), [number, 1][:: 1 if flag else -1]
        ),
    }[op]
    try:
        with opforge.policy(**policy), opforge.trace() as trace:
            return call().tolist(), trace
    except opforge.Error as error:
        return str(error)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(near_misses(), st.sampled_from([2, 64]))
def test_cached_and_uncached_calls_agree(probe, sequence, capacity):
    _caller.resize_cache(0)
    uncached = [outcome(probe, **call) for call in sequence]

    _caller.resize_cache(capacity)

    assert [outcome(probe, **call) for call in sequence * 2] == uncached * 2


def test_state_is_freed_on_eviction(probe):
    _caller.resize_cache(3)
    probe.window_sum(torch.ones(5), 1)
    kernel = probe.window_sum._opforge_binding.operator.own[0].kernel(None)
    library = ctypes.CDLL(str(kernel.path))

    for size in range(20, 30):
        probe.window_sum(torch.ones(size), 2)
    probe.window_sum(torch.ones(20), 13)  # Declined, and takes a place in the cache.

    assert library.states_made() - library.states_destroyed() == 2


@pytest.mark.gpu
def test_a_captured_graph_keeps_its_plan_through_eviction(scaffold):
    source = scaffold / "src/myops/scale_add/gpu.cu"
    source.write_text("""
        #include <opforge/gpu.h>
        #include "op.h"
        __global__ void fill(const float* value, float* out) { *out = *value; }
        struct Owner {
          float* value;
          ~Owner() { cudaMemset(value, 0, 4); }
          Status plan(const Args& args, Plan&) {
            const float alpha = args.alpha;
            cudaMalloc(&value, 4);
            cudaMemcpy(value, &alpha, 4, cudaMemcpyHostToDevice);
            return ok;
          }
          Status launch(const Args& args, const Context& context) const {
            return opforge::gpu::launch(context, fill, 1, 1, value, args.out.data<float>());
          }
        };
        OPFORGE_KERNEL(Owner)
    """)
    _caller.resize_cache(4)
    mine, x = opforge.load(scaffold), torch.ones(1, device="cuda")
    mine.scale_add(x, x, 7.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = mine.scale_add(x, x, 7.0)

    _caller.clear_cache()
    torch.cuda.synchronize()
    graph.replay()

    assert result.item() == 7.0


EVICTION = """
    import ctypes, sys, torch, opforge
    from concurrent.futures import ThreadPoolExecutor
    from opforge.runtime import _caller

    assert _caller.__file__.startswith(sys.argv[2])
    sys.setswitchinterval(1e-5)
    probe = opforge.load(sys.argv[1])

    def work(seed):
        for step in range(1500):
            x = torch.ones(3000 + (seed * step) % 7)
            assert probe.window_sum(x, 4)[-1] == 4

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    info = opforge.cache_info()
    _caller.clear_cache()
    library = ctypes.CDLL(str(probe.window_sum._opforge_binding.operator.own[0].kernel(None).path))
    print(info.hits, info.misses, library.states_made(), library.states_destroyed())
"""


@pytest.mark.slow
def test_state_is_freed_exactly_once_under_eviction_from_eight_threads(tmp_path):
    """The caller and the kernel both run under AddressSanitizer."""
    package = shutil.copytree(REPOSITORY / "src/opforge", tmp_path / "opforge")
    sanitize = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1")
    includes = (f"-I{package / 'include'}", f"-I{sysconfig.get_path('include')}")
    caller = (package / "runtime/native/module.cc", "-o", package / "runtime/_caller.abi3.so")
    includes += tuple(f"-include{path}" for path in package.glob("frameworks/*/native/*.cc"))
    run("g++", "-std=c++17", "-O1", "-fPIC", "-shared", *sanitize, *includes, *caller)
    runtimes = [
        run("g++", f"-print-file-name={name}").stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]

    done = python(
        EVICTION,
        PROBE,
        tmp_path,
        env={
            "PYTHONPATH": tmp_path,
            "PYTHONMALLOC": "malloc",
            "LD_PRELOAD": " ".join(runtimes),
            "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch leak. The counts cover ours.
            "CXX": " ".join(["g++", *sanitize]),
            "OPFORGE_PLAN_CACHE_SIZE": 2,
        },
    )

    hits, misses, made, destroyed = map(int, done.stdout.split())
    assert hits + misses == 12000 and min(hits, misses) > 500
    assert made == destroyed == misses


@pytest.mark.slow
def test_memory_stays_flat_over_a_million_calls_with_100000_shapes():
    program = """
        import torch, opforge
        from opforge import ops

        def resident_mib():
            return int(open("/proc/self/statm").read().split()[1]) * 4096 / 2**20

        weight = torch.ones(1)
        for shape in range(100_000):
            x = torch.ones(*[int(digit) + 1 for digit in f"{shape:05}"], 0, 1)
            for _ in range(10):
                ops.rms_norm(x, weight)
            if shape == 10_000:
                settled = resident_mib()
        print(resident_mib() - settled, *opforge.cache_info())
    """
    growth_mib, *info = python(program).stdout.split()

    assert info == ["900000", "100000", "4096", "4096"]
    assert float(growth_mib) < 2  # Under 25 bytes for each later shape.
