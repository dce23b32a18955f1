"""verify and bench take FP8 tensors, and dtypes as arguments."""

import torch

from opforge import float8_e4m3fn, float32
from opforge.project.model import open_project
from opforge.quality.bench import bench
from opforge.quality.subject import subjects
from support import write
from support.verifying import add_operator, failures, results, unary

CONVERT = """
    @operator(dtypes=[float32, float8_e4m3fn])
    def f(x: Tensor, to: DType = float32) -> Tensor:
        return x.like(x.shape, to)

    @f.samples
    def samples():
        yield {"x": normal(5, 70)}
        for dtype in (bfloat16, float8_e5m2, float8_e4m3fn):
            yield {"x": normal(5, 70), "to": dtype}
"""
REFERENCE = "def f(x, to): return (x.double() / 3).to(to)"
KERNEL = """
    #include "op.h"

    template <typename T>
    struct Third {
      template <typename To>
      bool convert(const Args& args) const {
        if (args.to != opforge::dtype_of<To>) return false;
        for (int64_t i = 0; i < args.x.numel(); ++i) {
          args.out.data<To>()[i] = To(float(args.x.data<T>()[i]) / 3);
        }
        return true;
      }

      Status launch(const Args& args, const Context&) const {
        convert<float>(args) || convert<bfloat16>(args) || convert<opforge::float8_e5m2>(args) ||
            convert<opforge::float8_e4m3fn>(args);
        return ok;
      }
    };
    OPFORGE_KERNEL(Third, float, opforge::float8_e4m3fn)
"""


def test_a_kernel_is_held_to_the_dtype_that_it_is_asked_for(tmp_path):
    twice_rounded = "def f(x, to): return (x.float() / 3).to(torch.float8_e5m2).to(to)"
    wrong_once = "def f(x, to): return (x.float() / (3.3 if to == torch.bfloat16 else 3)).to(to)"
    add_operator(tmp_path, "f", CONVERT, REFERENCE, coarse=twice_rounded, once=wrong_once)
    write(tmp_path, {"src/small/f/cpu.cc": KERNEL})

    found = results(tmp_path)

    assert (found["vendor.cpu"].detail, found["vendor.cpu"].calls) == ("", 2 * 4 * 7)
    assert found["portable.coarse"].detail.startswith("float32[5, 70] to=float32, contiguous")
    assert found["portable.once"].detail.startswith("float32[5, 70] to=bfloat16, contiguous")


def test_fp8_inputs_turn_negative(tmp_path):
    contract = unary("normal(5, 70)", "[float8_e4m3fn]", "x.like(x.shape[:1])")
    reference = "def f(x): return x.double().amax(1).to(x.dtype)"
    add_operator(tmp_path, "f", contract, reference, wrong=reference.replace("(1)", "(1).relu()"))

    assert "with x negative" in failures(tmp_path)["portable.wrong"]


def timed(project, dtypes):
    (subject,) = subjects(open_project(project), [], torch.device("cpu"))
    with torch.compiler.set_stance("force_eager"):
        groups = list(bench(subject, dtypes, print, rounds=2))
    assert all(rows[0].candidate == "portable.own" for rows in groups)
    return [(rows[0].case, rows[0].direction) for rows in groups]


def test_bench_times_each_dtype_that_a_sample_asks_for(tmp_path):
    add_operator(tmp_path, "f", CONVERT, REFERENCE, own=REFERENCE)

    assert timed(tmp_path, [float8_e4m3fn]) == [
        (f"float8_e4m3fn[5, 70] to={name}", "forward")
        for name in ("float32", "bfloat16", "float8_e5m2", "float8_e4m3fn")
    ]


def test_bench_times_no_backward_pass_of_integers(tmp_path):
    quantise = "def f(x): return x.round().to(torch.int8)"
    contract = unary("normal(5, 70)", output="x.like(x.shape, int8)")
    add_operator(tmp_path, "f", contract, quantise, own=quantise)

    assert timed(tmp_path, [float32]) == [("float32[5, 70]", "forward")]
