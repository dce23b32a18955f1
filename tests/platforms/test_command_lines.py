"""Builds with stand-in SDKs, whose compilers record what they are told."""

import os

import pytest

from opforge import platforms
from opforge.build.archs import parse_archs
from opforge.build.builder import Builder
from opforge.build.kernel import KernelRequest
from opforge.build.project import build_project
from opforge.project.model import open_project
from opforge.runtime.kernel import load_kernel
from support import write

COMMON = "-std=c++17 -O3 -fPIC -fvisibility=hidden"
SOURCE = """
    #include "op.h"
    struct Nothing {
      Status launch(const Args&, const Context&) const { return ok; }
    };
    OPFORGE_KERNEL(Nothing)
"""
# The source's name, the architectures asked for, the start of the compile line, the libraries.
DOCUMENTED = {
    "ascend": (
        "ascend.asc",
        ["Ascend910B4"],
        f"-xasc --npu-arch=dav-2201 {COMMON} -I{{home}}/include",
        "-lnnopbase -L{home}/lib64 -lascendcl -lstdc++",
    ),
    "kunlunxin": (
        "kunlunxin.xpu",
        [],
        f"-x xpu --xpu-arch=xpu3 --target={os.uname().machine}-linux-gnu -fno-builtin "
        f"{COMMON.replace('-O3', '-O2')} -I{{home}}/include",
        "-L{home}/so -lxpurt",
    ),
    "metax": (
        "metax.maca",
        ["xcore1000", "xcore1600"],
        f"-x maca --maca-path={{home}} {COMMON} -offload-arch=xcore1000 -offload-arch=xcore1600 "
        "-I{home}/include -I{home}/include/mcr",
        "-L{home}/lib -lmcruntime",
    ),
    "musa": (
        "musa.mu",
        ["mp_22", "MP31"],
        f"-x musa -mtgpu --musa-path={{home}} {COMMON} --offload-arch=mp_22 --offload-arch=mp_31 "
        "-I{home}/include",
        "-L{home}/lib -lmusart",
    ),
}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_vendors_command_line(name, machine, scaffold, monkeypatch):
    source, archs, compiling, linking = DOCUMENTED[name]
    home, platform = machine.sdk(name, "the vendor's sdk"), platforms.get(name)
    monkeypatch.setenv(platform.home_variables[0], str(home))
    write(scaffold / "src/myops/scale_add", {source: SOURCE})
    folder, builder = open_project(scaffold).operator("scale_add"), Builder()

    recipe = builder.recipe(KernelRequest(folder, platform), parse_archs(platform, archs))
    library = builder.make(recipe).path

    compiling, linking = ([w.format(home=home) for w in t.split()] for t in (compiling, linking))
    recorded, *others = machine.commands()
    assert recorded[: len(compiling)] == compiling
    assert recorded[-4:] == ["-c", f"scale_add_kernel.{source.split('.')[1]}", "-o", "kernel.o"]
    assert list(recipe.link[-len(linking) :]) == linking
    linked_by_vendor = [["-shared", "-fPIC", "--npu-arch=dav-2201"]] if name == "ascend" else []
    assert [command[:3] for command in others] == linked_by_vendor
    assert load_kernel(library, folder.contract).address


def test_the_device_here_sets_the_architecture(machine, scaffold):
    machine.sdk("musa")
    machine.printing("mthreads-gmi", "GPU 0 : MTT S5000 (UUID : 1f)\n")
    folder = open_project(scaffold).operator("scale_add")

    recipe = Builder().recipe(KernelRequest(folder, platforms.get("musa")))

    assert recipe.source.name == "gpu.cu"
    assert [flag for flag in recipe.compile if "arch" in flag[:14]] == ["--offload-arch=mp_31"]


def test_two_architectures_are_refused_where_an_object_holds_one(machine, scaffold):
    machine.sdk("ascend")
    write(scaffold / "src/myops/scale_add", {"ascend.asc": SOURCE})

    (outcome,) = build_project(open_project(scaffold), ["ascend"], ["dav-2201", "dav-3510"])

    assert outcome.status == "failed"
    assert "build once for each" in outcome.reason


@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "dav-2201", "xpu3", "xcore1000", "mp_31"])
def test_an_architecture_belongs_to_one_platform(arch):
    assert sum(each.parse_arch(arch) is not None for each in platforms.known().values()) == 1
    assert not any(each.parse_arch(f"{arch} -o x") for each in platforms.known().values())


def test_a_wrapper_of_aclnn_is_built_by_the_host_compiler_alone(machine, scaffold):
    machine.sdk("ascend")
    write(scaffold / "src/myops/scale_add", {"ascend.cc": SOURCE})

    (outcome,) = build_project(open_project(scaffold), ["ascend"])

    assert outcome.status == "built"
    assert not machine.log.exists()


@pytest.mark.parametrize(
    ("present", "linked"),
    [(["opapi"], ["opapi"]), (["opapi", "opapi_math", "opapi_nn"], ["opapi_math", "opapi_nn"])],
)
def test_canns_old_operator_library_is_not_mixed_with_its_successors(machine, present, linked):
    write(machine.sdk("ascend") / "lib64", {f"lib{name}.so": "" for name in present})
    ascend = platforms.get("ascend")

    flags = ascend.runtime_libraries(ascend.toolchain())

    assert [flag[2:] for flag in flags if flag.startswith("-lopapi")] == linked
