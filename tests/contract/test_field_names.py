"""Any name that a contract accepts is a field of Args, and a parameter in Python and PyTorch."""

import pytest
import torch

import opforge
from support import write
from support.building import build

SAME = """
    linux unix Input Output Text Ints Optional Status int64_t OpforgeValue values opforge half half2
    defined offsetof self args int_ _opforge_call make Tensor NoneType
"""
UNDERSCORED = """
    NULL EOF INFINITY I linux errno wchar_t static_cast thread_local and_eq decltype Args float M_PI
    opforge_from opforge_signature OPFORGE_NONE OPFORGE_SIGNATURE
"""
FIELDS = [
    *((name, name) for name in SAME.split()),
    *((name, f"{name}_") for name in UNDERSCORED.split()),
    *[("int", "int__"), ("__LINE__", "arg__LINE__"), ("_Pragma", "arg_Pragma")],
]
NAMES = list(dict.fromkeys(name for name, _ in FIELDS))


@pytest.fixture
def project(tmp_path, cache):
    reads = "".join(f"*out++ = *args.{field};" for _, field in FIELDS)
    kernel = f"""
        #include <stddef.h>
        #include <errno.h>
        #include <math.h>
        #undef linux
        #undef unix
        #include "op.h"
        #define I the_imaginary_unit
        static_assert(NULL == 0 && EOF == -1 && M_PI > 3, "the macros are back");
        struct Echo {{
          Status launch(const Args& args, const Context&) const {{
            float* out = args.class_.data<float>();
            {reads}
            return ok;
          }}
        }};
        OPFORGE_KERNEL(Echo)
    """
    parameters = ", ".join(f"{name}: int | None = 0" for name in NAMES)
    contract = f"""
        import opforge
        @opforge.operator(dtypes=[opforge.float32], outputs=["class"])
        def echo(x: opforge.Tensor, {parameters}) -> opforge.Tensor:
            return x.like([{len(FIELDS)}])
    """
    files = {"op.py": contract, "cpu.cc": kernel, "gpu.cu": kernel}
    write(tmp_path / "odd/echo", files)
    return write(tmp_path, {"pyproject.toml": 'tool.opforge.package = "odd"'})


def test_each_field_holds_its_own_argument(project):
    echo, given = opforge.load(project).echo, {name: index for index, name in enumerate(NAMES)}
    expected = [given[name] for name, _ in FIELDS]

    def call(x):
        return echo(x, **given)

    assert opforge.which(echo, torch.ones(1), **given).impl == "vendor.cpu"
    for function in call, torch.compile(call, fullgraph=True, backend="aot_eager"):
        assert function(torch.ones(1)).tolist() == expected


@pytest.mark.slow
def test_nvcc_takes_them_too(project):
    assert build(project, "cuda", ["sm_90"]).status == "built"
