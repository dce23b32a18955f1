"""One plugin against two real releases, with the compiler and the loader as oracles."""

import json
import sysconfig
import textwrap

import pytest

from support import TOOLS, cli, python, run
from support.abi import error_lines, shared_library

pytestmark = pytest.mark.slow

PLUGIN = """
    #include "include/pynative/utils/pyboost/customize/pixel_shuffle.h"
    #include "include/pynative/utils/pyboost/functions/auto_grad_guard.h"
    #include "include/pynative/utils/pyboost/op_runner.h"
    #include "include/utils/thread_pool.h"
    #include "utils/ms_context.h"

    namespace boost = mindspore::kernel::pyboost;
    using namespace mindspore;

    bool Early() { return MsContext::GetInstance()->get_param<bool>(MS_CTX_PRECOMPILE_ONLY); }
    bool Profiling() { return MsContext::GetInstance()->get_param<bool>(MS_CTX_ENABLE_PROFILING); }
    bool NeedsGradient() { return boost::OpRunStatus::Get().RequireGrad(); }
    size_t Rank(const tensor::TensorPtr &x) { return x->shape().size(); }
    auto Task(common::ThreadContext &context) { return context.task; }
    tensor::TensorPtr Shuffle(const boost::OpPtr &op, const tensor::TensorPtr &x) {
      return boost::PixelShuffleCustomize(op, x, nullptr);
    }
"""
FOLDERS = (
    "",
    "third_party",
    "third_party/include",
    "third_party/robin_hood_hashing",
    "mindspore",
    "mindspore/ccsrc",
    "mindspore/ccsrc/include",
    "mindspore/core/include",
    "mindspore/core/mindrt/include",
    "mindspore/ops",
    "mindspore/ops/include",
)


def only(pattern):
    found = list(TOOLS.glob(pattern))
    assert len(found) == 1, f"no {pattern}: run .ci/install/mindspore.sh"
    return found[0]


def package(version):
    site = "" if version == "2.9.0" else "lib/python*/site-packages/"
    return only(f"mindspore-{version}/{site}mindspore")


def flags(version):
    includes = [f"-I{package(version) / 'include' / folder}" for folder in FOLDERS]
    includes.append(f"-I{sysconfig.get_path('include')}")
    return ["-std=c++17", "-D_GLIBCXX_USE_CXX11_ABI=0", "-DENABLE_FAST_HASH_TABLE=1", *includes]


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    libraries = (f"-L{package('2.9.0')}/lib", "-lmindspore_pyboost", "-lmindspore_core")
    path = tmp_path_factory.mktemp("plugin") / "plugin.so"
    return shared_library(path, PLUGIN, *flags("2.9.0"), *libraries, language="c++")


def test_used_by_lists_the_lines_that_the_newer_release_rejects(tmp_path, plugin):
    source, moved = tmp_path / "plugin.cc", tmp_path / "moved.cc"
    source.write_text(textwrap.dedent(PLUGIN))
    moved.write_text('#include "utils/stream_guard.h"\nint id = mindspore::CurrentStream::id();\n')
    assert error_lines(moved, *flags("2.9.0")) == set()
    rejected = {
        (str(path), line)
        for path in (source, moved)
        for line in error_lines(path, *flags("2.10.0"))
    }

    wheels = [only(f"wheels/mindspore-{version}-*.whl") for version in ("2.9.0", "2.10.0")]
    done = cli("abi", "diff", *wheels, "--used-by", tmp_path, "--json", check=False)
    uses = json.loads(done.stdout)["uses"]
    assert done.returncode == 1 and len(rejected) == 4
    assert {(use["path"], use["line"]) for use in uses} == rejected
    assert uses[0]["new_name"].endswith("utils/current_state.h")


@pytest.mark.parametrize(("version", "loads"), [("2.9.0", True), ("2.10.0", False)])
def test_check_agrees_with_the_loader(plugin, version, loads):
    folder = package(version)
    search = {"LD_LIBRARY_PATH": f"{folder}/lib:{folder}/lib/plugin"}
    loaded = python(
        "import ctypes, os, sys; ctypes.CDLL(sys.argv[1]); os._exit(0)",
        plugin,
        env=search,
        check=False,
    )
    report = json.loads(
        cli("abi", "check", plugin, "--against", folder, "--json", check=False).stdout
    )
    assert report["ok"] == (loaded.returncode == 0) == loads, (loaded.stderr, report["problems"])
    if not loads:
        [detail] = [p["detail"] for p in report["problems"] if "PixelShuffle" in p["detail"]]
        needed, nearest = detail.split("; the nearest")
        assert "OpRunner" in needed and "OpRunner" not in nearest


def test_a_library_that_only_mindspores_import_completes_is_accepted(tmp_path):
    folder = package("2.10.0")
    links = ("-Wl,--no-as-needed", f"-L{folder}/lib", "-lmindspore_cpu", "-lmindspore_tools")
    library = shared_library(tmp_path / "user.so", "", *links)
    code = "import ctypes, os, sys, mindspore; ctypes.CDLL(sys.argv[1]); os._exit(0)"
    run(TOOLS / "mindspore-2.10.0/bin/python", "-c", code, library)
    assert cli("abi", "check", library, "--against", folder).stdout.startswith("ok:")
