"""Kernels of several files, several kernels for a platform, and headers from elsewhere."""

import ctypes
import json

import pytest
import torch

import opforge
from opforge import platforms
from opforge.build.archs import within
from opforge.build.project import build_project
from opforge.project.model import open_package, open_project
from opforge.quality.subject import subjects
from opforge.quality.verify import verify
from opforge.runtime.libraries import find_library, kernel_names
from support import cli, edit, write
from support.building import answer, answering, build, needs_nvcc, wrapper
from support.docs import blocks
from support.wheels import build_wheel, unpack

OPERATOR = "src/myops/scale_add"
CPU, CUDA = platforms.get("cpu"), platforms.get("cuda")


@pytest.fixture
def split(scaffold):
    """Its kernel gives one() + two(), of which only the second reads a header."""
    files = {
        "build.toml": 'sources = ["*.cc", "../common/**/*.cc", "*.cu"]',
        "one.cc": "int one() { return 1; }",
        "../common/deep/one.cc": '#include "two.h"\nint two() { return TWO; }',
        "../common/deep/two.h": "#define TWO 20",
    }
    write(scaffold / OPERATOR, files)
    return answering(scaffold, "int one(); int two();", "one() + two()")


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Call it for the number of compiles since the last call."""
    log = tmp_path / "compiles"
    script = f'case "$*" in *" -c "*) echo >> {log};; esac; exec c++ "$@"'
    monkeypatch.setenv("CXX", str(wrapper(tmp_path, script)))
    monkeypatch.setenv("CCACHE_DISABLE", "1")

    def count():
        log.touch()
        lines = log.read_text().count("\n")
        log.unlink()
        return lines

    return count


def test_an_edit_recompiles_only_what_it_touches(split, compiled):
    folder = split / OPERATOR
    assert (answer(split), compiled()) == (21, 3)
    assert (build(split).status, compiled()) == ("cached", 0)

    edit(folder / "../common/deep/two.h", "20", "30")
    assert (answer(split), compiled()) == (31, 1)

    write(folder, {"reader.cc": '#include "op.h"\nint size() { return sizeof(Args); }'})
    assert (answer(split), compiled()) == (31, 1)

    edit(folder / "op.py", "alpha: float = 1.0", "alpha: float = 1.0, more: int = 0")
    assert (build(split).status, compiled()) == ("built", 1)

    (folder / "reader.cc").unlink()
    assert (answer(split), compiled()) == (31, 0)

    write(folder, {"build.toml": (folder / "build.toml").read_text() + '\nflags = ["-DNEW"]'})
    assert (answer(split), compiled()) == (31, 3)


@pytest.mark.parametrize("jobs", [1, 3])
def test_sources_compile_side_by_side_within_max_jobs(split, tmp_path, monkeypatch, jobs):
    """Each compiler waits until as many are running as may be, and fails if there are more."""
    busy, met = tmp_path / "busy", tmp_path / "met"
    busy.mkdir()
    script = f"""
        case "$*" in *" -c "*) ;; *) exec c++ "$@";; esac
        : > {busy}/$$
        for try in $(seq 600); do
          [ $(ls {busy} | wc -l) -ge {jobs} ] && : > {met}
          [ -e {met} ] && break; sleep 0.1
        done
        [ -e {met} ] && c++ "$@" && [ $(ls {busy} | wc -l) -le {jobs} ] && rm {busy}/$$
    """
    monkeypatch.setenv("CXX", str(wrapper(tmp_path, script)))
    monkeypatch.setenv("CCACHE_DISABLE", "1")
    monkeypatch.setenv("MAX_JOBS", str(jobs))
    monkeypatch.setattr("opforge.build.builder.free_memory_bytes", lambda: None)

    assert answer(split) == 21


def test_the_errors_of_every_source_are_shown_and_the_rest_is_kept(split, compiled):
    folder = split / OPERATOR
    write(folder, {"one.cc": "int one() { return first; }\nint other() { return second; }"})
    edit(folder / "../common/deep/two.h", "20", "third")

    (failed,) = build_project(open_project(split), ["cpu"])

    assert all(
        f"'{name}' was not declared" in failed.reason for name in ("first", "second", "third")
    )
    assert f"{folder}/one.cc:2:" in failed.reason and compiled() == 3
    write(folder, {"one.cc": "int one() { return 1; }", "../common/deep/two.h": "#define TWO 2"})
    assert (answer(split), compiled()) == (3, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "add the file that defines it to `sources`"),
        ('sources = ["on.cc"]', "scale_add/on.cc, which names no file"),
        ('sources = ["../common/deep/*"]', "two.h is in sources, and is no source file"),
        ("[cpu_fast]", "'cpu_fast' is not a key"),
    ],
)
def test_a_wrong_list_of_sources_is_explained(split, settings, message):
    write(split / OPERATOR, {"build.toml": settings})

    assert message in build_project(open_project(split), ["cpu"])[0].reason


def test_a_further_kernel_is_tried_first_and_may_decline(scaffold):
    small = """
        #include "op.h"
        struct Small {
          Status plan(const Args& args, Plan& plan) {
            return args.x.numel() > 1 ? plan.decline("takes one element") : ok;
          }
          Status launch(const Args& args, const Context&) const {
            args.out.data<float>()[0] = ANSWER;
            return ok;
          }
        };
        OPFORGE_KERNEL(Small)
    """
    write(
        scaffold / OPERATOR,
        {"cpu_Small.cc": small, "build.toml": 'cpu_small.flags = ["-DANSWER=7"]'},
    )
    installed = unpack(build_wheel(scaffold, platforms="cpu"), scaffold / "../a/b/site") / "myops"

    for ops in map(opforge.load, (scaffold, installed)):
        with opforge.trace() as calls:
            results = [ops.scale_add(torch.ones(n), torch.ones(n)).tolist() for n in (1, 2)]
        assert results == [[7], [2, 2]]
        assert [call.impl for call in calls] == ["vendor.cpu_small", "vendor.cpu"]
    listed = json.loads((installed / "_opforge/manifest.json").read_text())["libraries"]
    assert [each["kernel"] for each in listed] == ["", "cpu_small"]  # The release reads the first.


def test_verify_skips_a_further_kernel_that_cannot_run_here(scaffold):
    files = {"cpu_tuned.cc": "OPFORGE_KERNEL", "build.toml": 'cpu_tuned.needs = ["absent"]'}
    write(scaffold / OPERATOR, files)
    with (scaffold / "pyproject.toml").open("a") as file:
        file.write('deps.absent.header = "absent.h"')
    edit(scaffold / OPERATOR / "op.py", "[(), (0,), (7,), (33, 127), (2, 3, 20001)]", "[(2,)]")
    (subject,) = subjects(open_project(scaffold), [], torch.device("cpu"))

    tuned, plain, _ = verify(subject)

    assert tuned.ok and tuned.skipped and "no absent.h" in tuned.detail
    assert plain.ok and plain.calls


def test_a_file_is_a_further_kernel_only_if_it_has_a_table(scaffold):
    files = {
        "cpu.cc": '#include "cpu_body.cc"',
        "cpu_body.cc": "OPFORGE_KERNEL(Body)",
        "cpu_test.cc": "int main() {}",
        "cpu_wide.cpp": '#define WIDTH 8\n#include "cpu_body.cc"',
        "gpu_tiled.cu": "OPFORGE_KERNEL(Tiled)",
        "cuda_tiled.cu": "OPFORGE_KERNEL(Tiled)",
        "cpu_old.cc": "OPFORGE_KERNEL(Old)",
        "build.toml": "[cpu_wide]\n[cuda_tiled]\n[rocm_tiled]",
    }
    write(scaffold / OPERATOR, files)
    folder = open_project(scaffold).operator("scale_add")

    def found(name):
        return [(key, path.name) for key, path in folder.kernels(platforms.get(name)).items()]

    assert found("cpu") == [("cpu_wide", "cpu_wide.cpp"), ("cpu", "cpu.cc")]
    assert found("cuda") == [("cuda_tiled", "cuda_tiled.cu"), ("cuda", "gpu.cu")]
    assert found("rocm") == [("rocm_tiled", "gpu_tiled.cu"), ("rocm", "gpu.cu")]
    assert folder.undeclared() == {folder.path / "cpu_old.cc": "cpu_old"}


@pytest.mark.parametrize(
    ("wanted", "limit", "built"),
    [
        ("sm_80 sm_90", "sm_90a", "sm_90a"),
        ("sm_80 sm_100", "sm_90a", ""),
        ("sm_80", "sm_80 sm_90", "sm_80"),
        ("sm_86 sm_100", "sm_75 sm_80 sm_90", "sm_80 sm_90"),
    ],
)
def test_an_operators_architectures_limit_what_is_asked(wanted, limit, built):
    assert within(CUDA, wanted.split(), limit.split()) == tuple(built.split())


@pytest.mark.slow
@needs_nvcc
def test_a_kernel_for_one_gpu_leaves_the_others_to_the_general_one(scaffold):
    same_name = "namespace { __global__ void work() {} }\nint %s() { work<<<1, 1>>>(); return 0; }"
    settings = 'cuda.sources = ["part.cu"]\ncuda_hopper.archs = ["sm_90a"]'
    write(scaffold / OPERATOR, {"build.toml": settings, "part.cu": same_name % "part"})
    answering(answering(scaffold, answer="0"), answer="2", source=f"{OPERATOR}/cuda_hopper.cu")
    answering(scaffold, same_name % "own" + "\nint part();", "&part != &own", f"{OPERATOR}/gpu.cu")

    done = cli("build", scaffold, "--arch=sm_80", "--platform=cuda", "--json")
    hopper, general = json.loads(done.stdout)["targets"]
    assert (hopper["impl"], hopper["status"]) == ("vendor.cuda_hopper", "skipped")
    assert "limited to sm_90a" in hopper["reason"]
    assert ctypes.CDLL(general["path"]).opforge_kernel() == 1

    folder = open_project(scaffold).operator("scale_add")
    assert ctypes.CDLL(find_library(folder, CUDA, "sm_90", "cuda_hopper")).opforge_kernel() == 2
    with pytest.raises(opforge.Error, match="sm_90a, and the device is sm_80"):
        find_library(folder, CUDA, "sm_80", "cuda_hopper")

    wheel = build_wheel(scaffold, platforms="cuda", archs="sm_80")
    folder = open_package("myops", unpack(wheel, scaffold / "../a/b/site") / "myops").operator(
        "scale_add"
    )
    assert kernel_names(folder, CUDA) == ["cuda_hopper", "cuda"]
    with pytest.raises(opforge.Error, match=r"without this kernel .* limited to sm_90a"):
        find_library(folder, CUDA, "sm_90", "cuda_hopper")


def test_the_manuals_settings_are_valid(scaffold):
    *_, sources, hopper = blocks("docs/building.md", "toml")
    files = ["tiling.cc", "../common/a.cu", "instances/half/b.cu"]
    write(scaffold / OPERATOR, dict.fromkeys(files, ""))
    write(scaffold / OPERATOR, {"build.toml": sources + hopper, "cuda_hopper.cu": "OPFORGE_KERNEL"})
    folder = open_project(scaffold).operator("scale_add")

    def names(platform, kernel):
        return [path.name for path in folder.sources(platform, kernel)]

    assert names(CPU, "cpu") == ["cpu.cc", "tiling.cc"]
    assert names(CUDA, "cuda") == ["gpu.cu", "tiling.cc", "a.cu", "b.cu"]
    assert names(CUDA, "cuda_hopper") == ["cuda_hopper.cu", "tiling.cc", "a.cu"]


def test_headers_may_come_from_a_python_package(scaffold, tmp_path, monkeypatch):
    with (scaffold / "pyproject.toml").open("a") as file:
        file.write('[tool.opforge.deps.tiles]\nheader = "tiles/size.h"\nwheels = ["tiles_py"]\n')
    write(scaffold / OPERATOR, {"build.toml": 'needs = ["tiles"]'})
    answering(scaffold, "#include <tiles/size.h>")
    assert "there is no tiles/size.h" in build_project(open_project(scaffold), ["cpu"])[0].reason

    site = write(tmp_path / "site", {"tiles_py/include/tiles/size.h": "#define ANSWER 5"})
    monkeypatch.syspath_prepend(site)
    found = cli("deps", "install", "tiles", cwd=scaffold, env={"TILES_HOME": site / "tiles_py"})
    assert found.stdout == f"export TILES_HOME={site}/tiles_py\n"
    installed = unpack(build_wheel(scaffold, platforms="cpu"), tmp_path / "a/b/site") / "myops"
    library = find_library(open_project(scaffold).operator("scale_add"), CPU, None)
    assert ctypes.CDLL(library).opforge_kernel() == 5

    (site / "tiles_py/include/tiles/size.h").unlink()  # Those who install the wheel need none.
    library = find_library(open_project(installed).operator("scale_add"), CPU, None)
    assert ctypes.CDLL(library).opforge_kernel() == 5
