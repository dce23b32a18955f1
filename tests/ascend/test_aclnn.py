"""Kernels are built as for an NPU, against a stand-in CANN, and then run on the CPU's tensors."""

import ctypes
import dataclasses
import gc
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import opforge
from opforge import platforms
from opforge.cli.scaffold import create_project
from opforge.frameworks.torch import host
from opforge.frameworks.torch.calls import describe_call
from opforge.frameworks.torch.runners import make_runner
from opforge.project.model import open_project
from opforge.runtime.implementations import Native
from opforge.runtime.site import as_callable
from support import cli, python, write
from support.docs import blocks

MIX = {
    "op.py": """
        from opforge import LaunchOnly, Tensor, float32, operator

        @operator(dtypes=[float32])
        def mix(x: Tensor, y: Tensor | None, z: Tensor | None, scale: float | None,
                axes: list[int], mode: str, step: LaunchOnly[int]) -> Tensor:
            return x.like()
        """,
    "ascend.asc": """
        #include <aclnnop/aclnn_mix.h>
        #include <opforge/aclnn.h>

        #include "op.h"

        namespace aclnn = opforge::aclnn;

        struct Mix : aclnn::Kernel<Mix> {
          static auto call(const Args& args) {
            return OPFORGE_ACLNN(aclnnMix, nullptr, args.z, aclnn::list(args.x, args.y), args.scale,
                                 std::array<int64_t, 2>{7, 8}, args.axes, std::vector{0.5, 2.0},
                                 std::array{true, false}, args.mode, args.x.dtype(), args.step,
                                 aclnn::Formatted{args.out, ACL_FORMAT_NHWC});
          }
          Status plan(const Args& args, Plan& plan) {
            return args.mode == "no" ? plan.decline("not that mode") : Kernel::plan(args, plan);
          }
        };
        OPFORGE_KERNEL(Mix)
        """,
}


@dataclasses.dataclass
class Built:
    project: Path
    libraries: dict
    cann: ctypes.CDLL

    def plan(self, name, *args):
        """What runs calls like this one, or the reason for declining."""
        folder = open_project(self.project).operator(name)
        kernel = Native(folder, "vendor.ascend", platforms.get("cpu"), self.libraries[name])
        call, place = describe_call(folder.contract, args)
        prepared = kernel.prepare(call)
        if isinstance(prepared, str):
            return prepared
        return as_callable(make_runner(folder.contract, kernel.id, prepared, call, place))

    def live(self):
        gc.collect()
        return self.cann.stand_in_live_executors(), self.cann.stand_in_live_objects()


@pytest.fixture(scope="module")
def built(tmp_path_factory, cann):
    """A new project: its skeleton as `tiled`, the manual's wrappers, and mix."""
    root = tmp_path_factory.mktemp("ascend")
    package = root / "myops/src" / create_project(root / "myops", ["ascend"])
    shutil.copytree(package / "scale_add", package / "tiled")
    contract = (package / "tiled/op.py").read_text()
    write(package / "tiled", {"op.py": contract.replace("scale_add", "tiled")})
    wrapper, steps = blocks("docs/ascend.md", "cpp")
    (package / "scale_add/ascend.asc").unlink()
    write(package / "scale_add", {"ascend.cc": wrapper})
    halves = re.sub(r"  static auto.*?\n  }\n", lambda _: steps, wrapper, flags=re.DOTALL)
    write(
        package / "halves", {"ascend.cc": halves, "op.py": contract.replace("scale_add", "halves")}
    )
    write(package / "mix", MIX)
    libraries = cann.build(open_project(root / "myops"))
    host.attach()
    return Built(root / "myops", libraries, cann.library)


def counting(*shape, start=0):
    return torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.float32).view(shape)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.mT,
        lambda x: x[1:, 1::2, 2:],
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: x[1, 2, 3],
        lambda x: x[:0],
    ],
)
def test_each_launch_reads_its_own_tensors_through_their_strides(built, view):
    pairs = [[view(counting(2, 4, 5, start=100 * i + j)) for j in (0, 7)] for i in range(3)]
    for x, y in pairs:
        assert torch.equal(built.plan("scale_add", x, y, 0.5)(x, y, 0.5), 0.5 * x + y)
    assert built.live() == (0, 0)


def test_operators_in_a_row_share_scratch_that_their_workspace_leaves_alone(built):
    x, y = counting(3, 50), counting(3, 50, start=7)
    assert torch.equal(built.plan("halves", x, y, 3.0)(x, y, 3.0), 3 * x + y)


def test_every_kind_of_parameter_arrives(built):
    x, y, z = (counting(1, 2, 3, start=start) for start in (0, 10, 100))
    for args, total, report in [
        ((x, y, z, 1.5, [3, -1], "näh", 0), x + y + z, "[1.5] [7] [8] [3,-1]"),
        ((x, None, None, None, [], "näh", 0), x, "none [7] [8] []"),
    ]:
        mix = built.plan("mix", *args)
        assert torch.equal(mix(*args), total)
        rest = " [0.5,2] [1,0] dtype=0 number=0 formats=47,1 näh"
        assert built.cann.stand_in_report().decode() == report + rest
    del mix
    assert built.live() == (0, 0)
    assert built.plan("mix", x, y, z, 1.5, [], "no", 0) == "not that mode"


def test_a_launch_only_value_is_not_frozen_into_the_executor(built):
    args = (counting(3), None, None, None, [], "")
    mix = built.plan("mix", *args, 5)
    for step in (5, 0, 6):
        mix(*args, step)
        assert f"number={step}" in built.cann.stand_in_report().decode()


def test_threads_that_share_a_plan_keep_their_own_addresses(built):
    add = built.plan("scale_add", counting(64), counting(64), 1.0)

    def work(number):
        x = counting(64, start=number)
        return all(torch.equal(add(x, x, 1.0), 2 * x) for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_what_cann_does_not_support_is_declined_in_its_words(built):
    x = counting(3).double()
    reason = "aclnnAdd refuses these arguments: EZ1001: no support for dtype 11"
    assert built.plan("scale_add", x, x, 1.0) == reason


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("GetWorkspaceSize", "plan of vendor.ascend: aclnnAddGetWorkspaceSize returned 561000: "),
        ("Run", "launch of vendor.ascend: aclnnAdd returned 561000: "),
        ("aclCreateScalar", "CANN cannot convert an argument: "),
    ],
)
def test_a_failure_raises_with_canns_message_and_frees_everything(
    built, monkeypatch, function, message
):
    monkeypatch.setenv("STAND_IN_FAILS", function)
    x = counting(3)
    with pytest.raises(opforge.Error, match=f"{message}EZ9999: 100% broken {function}$"):
        built.plan("scale_add", x, x, 1.0)(x, x, 1.0)
    assert built.live() == (0, 0)


def test_a_launch_never_runs_on_too_little_workspace(built, monkeypatch):
    x = counting(3)
    add = built.plan("scale_add", x, x, 1.0)
    monkeypatch.setenv("STAND_IN_FAILS", "Growth")
    with pytest.raises(opforge.Error, match="wants 13 bytes of workspace, but 12"):
        add(x, x, 1.0)
    built.cann.aclGetRecentErrMsg()


ON_AN_OLD_RELEASE = """
    import ctypes, sys, torch, opforge
    cann = ctypes.CDLL(sys.argv[1])
    ops = opforge.load(sys.argv[2])
    opforge.register("myops::scale_add", "vendor.cpu", sys.argv[3], platform="cpu")
    x = torch.arange(3.0)
    assert all(torch.equal(ops.scale_add(x, x, 2.0), 3 * x) for _ in range(3))
    print(cann.stand_in_executors_made(), cann.stand_in_live_executors())
    """


@pytest.mark.slow
def test_a_release_that_cannot_destroy_an_executor_leaks_one_for_each_plan(built, cann, tmp_path):
    write(tmp_path, {"exports": "{ local: aclDestroyAclOpExecutor; };"})
    library = cann.link(tmp_path, f"-Wl,--version-script={tmp_path}/exports")

    done = python(ON_AN_OLD_RELEASE, library, built.project, built.libraries["scale_add"])

    assert done.stdout.split() == ["4", "1"]


@pytest.mark.parametrize("count", [0, 1, 4096, 4097, 41 * 4096 + 3])
def test_the_skeletons_tiles_cover_every_element(built, count):
    x, y = counting(count), counting(count, start=5)
    assert torch.equal(built.plan("tiled", x, y, 2.0)(x, y, 2.0), 2 * x + y)
    assert built.plan("tiled", x.half(), y.half(), 2.0) == "has no float16 variant"


def test_the_skeleton_reports_a_launch_that_failed(built, monkeypatch):
    monkeypatch.setenv("STAND_IN_LAUNCH_FAILS", "1")
    x = counting(3)
    with pytest.raises(opforge.Error, match="the launch returned 507015"):
        built.plan("tiled", x, x, 2.0)(x, x, 2.0)


def test_the_skeleton_does_not_build_for_a_chip_on_which_it_would_copy_nothing(built, cann):
    (outcome,) = cann.outcomes(open_project(built.project), ["tiled"], ["Ascend310P3"])

    assert "DataCopyPad copies nothing on a 310P" in outcome.reason


def test_new_adds_a_skeleton_that_says_it_was_never_compiled(tmp_path):
    done = cli("new", tmp_path / "mine", "--platform", " Ascend", "--platform", "cuda", "--json")
    skeleton = Path(json.loads(done.stdout)["path"], "src/mine/scale_add/ascend.asc")
    assert "NEVER BEEN COMPILED by a real toolchain" in skeleton.read_text().splitlines()[0]


@pytest.mark.parametrize(
    ("name", "message"), [("acsend", "did you mean 'ascend'"), ("kunlunxin", "no kernel skeleton")]
)
def test_new_refuses_a_platform_that_it_has_nothing_for(tmp_path, name, message):
    with pytest.raises(opforge.Error, match=message):
        create_project(tmp_path / "mine", [name])
    assert not (tmp_path / "mine").exists()
