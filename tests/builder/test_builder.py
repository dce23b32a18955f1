import json
import shutil
import sys

import pytest
import torch

import opforge
from opforge.platforms.jobs import free_memory_bytes, job_count
from support import cli, edit, python, run, write
from support.building import (
    KERNEL,
    answer,
    answering,
    build,
    configure,
    needs_nvcc,
    scaled,
    use_factor,
    wrapper,
)
from support.sdks import Machine


def add_operator(project, name):
    folder = project / "src/myops/deep/down" / name
    shutil.copytree(project / "src/myops/scale_add", folder)
    for file in ("op.py", "reference.py"):
        edit(folder / file, "scale_add", name)
    return folder


def test_a_new_project_passes_its_own_test(tmp_path, cache):
    cli("new", tmp_path / "My Öps-2")

    assert (tmp_path / "My Öps-2/src/my_ops_2/scale_add/op.py").exists()
    assert "1 passed" in run(sys.executable, "-m", "pytest", cwd=tmp_path / "My Öps-2").stdout


def test_new_overwrites_nothing(scaffold):
    (scaffold / KERNEL).write_text("mine")

    refused = cli("new", scaffold, check=False)

    assert (refused.returncode, (scaffold / KERNEL).read_text()) == (1, "mine")
    assert "is not empty" in refused.stderr


def test_a_first_call_builds_and_says_so_once(scaffold, capfd):
    scaled(scaffold)
    assert "building scale_add for cpu" in capfd.readouterr().err
    scaled(scaffold)
    assert capfd.readouterr().err == ""


@needs_nvcc
def test_cuda_builds_without_a_gpu_and_the_architecture_counts(scaffold):
    answering(scaffold, "__global__ void work() {}", "1", "src/myops/scale_add/gpu.cu")
    old, new = build(scaffold, "cuda", ["8.0"]), build(scaffold, "cuda", ["sm_90"])

    assert (old.status, new.status) == ("built", "built")
    assert b"sm_80" in old.path.read_bytes() and b"sm_80" not in new.path.read_bytes()
    assert build(scaffold, "cuda", ["SM_80"]).status == "cached"


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=needs_nvcc)])
def test_odd_characters_in_any_path_stay_text(scaffold, tmp_path, monkeypatch, platform):
    odd = tmp_path / f"é a:b,$HOME $(touch {tmp_path.name}) `false` #'\""
    odd.mkdir()
    project = shutil.move(scaffold, odd / "myops")
    write(
        odd,
        {
            "factor.h": "int factor();\n#define FACTOR factor()",
            "f.cc": "int factor() { return 6; }",
        },
    )
    run("c++", "-shared", "-fPIC", "f.cc", "-o", "libfactor.so", cwd=odd)
    use_factor(project, "#include <factor.h>")
    configure(project, include=[str(odd)], libraries=["factor"], library_dirs=[".."])
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(odd / "cache"))
    monkeypatch.setenv("TMPDIR", str(odd))
    monkeypatch.setattr("tempfile.tempdir", None)

    archs = ["sm_90"] * (platform == "cuda")
    assert [build(project, platform, archs).status for _ in range(2)] == ["built", "cached"]
    assert scaled(project) == 6


def test_a_changed_static_library_is_linked_again(scaffold):
    answering(scaffold, "int factor();\n#define FACTOR factor()", "FACTOR")
    configure(scaffold, libraries=["factor"], library_dirs=["."])
    for factor in (2, 3):
        write(scaffold, {"f.cc": f"int factor() {{ return {factor}; }}"})
        run("sh", "-c", "c++ -c -fPIC f.cc && ar rc libfactor.a f.o", cwd=scaffold)
        assert answer(scaffold) == factor


def test_one_broken_operator_costs_no_other(scaffold):
    broken = add_operator(scaffold, "broken")
    edit(broken / "cpu.cc", "args.alpha", "args.alpah")
    edit(add_operator(scaffold, "unreadable") / "op.py", "dtypes=FLOATS", "dtypes=FLAOTS")

    done = cli("build", scaffold, "--platform", "cpu", "--json", check=False)

    statuses = {target["name"]: target["status"] for target in json.loads(done.stdout)["targets"]}
    assert statuses == {"broken": "failed", "unreadable": "failed", "scale_add": "built"}
    assert done.returncode == 1
    assert f"{broken}/cpu.cc:9:" in done.stderr and "alpah" in done.stderr
    assert "unreadable/op.py:4" in done.stderr and "Traceback" not in done.stderr

    ops, x = opforge.load(scaffold), torch.ones(1)
    assert ops.scale_add(x, x).item() == 2
    with pytest.raises(opforge.Error, match="alpah"):
        ops.broken(x, x)
    with pytest.raises(opforge.Error, match="FLAOTS"):
        ops.unreadable(x, x)


def test_without_a_compiler_the_reference_runs_after_one_warning(scaffold, tmp_path):
    program = """
        import sys, torch, opforge
        ops = opforge.load(sys.argv[1])
        with opforge.trace() as calls:
            print([ops.scale_add(torch.ones(n), torch.ones(n)).sum().item() for n in (1, 2)])
        print({call.impl for call in calls})
    """
    env = {"PATH": tmp_path, "CXX": None}
    done = python(program, scaffold, env=env)

    assert done.stdout.splitlines() == ["[2.0, 4.0]", "{'reference.torch'}"]
    (warning,) = done.stderr.splitlines()
    assert "scale_add runs its reference" in warning and "no C++ compiler" in warning
    assert "no C++ compiler" in cli("list", scaffold, env=env).stdout
    assert cli("build", scaffold, env=env, check=False).returncode == 1  # It requires cpu.


def test_an_absent_optional_toolchain_is_a_skip_unless_it_was_asked_for(scaffold, tmp_path):
    env = {"CUDA_HOME": tmp_path}
    targets = json.loads(cli("build", scaffold, "--json", env=env).stdout)["targets"]

    by_platform = {target["platform"]: target for target in targets}
    assert by_platform["cpu"]["status"] == "built"
    assert by_platform["cuda"]["status"] == "skipped"
    assert "CUDA_HOME" in by_platform["cuda"]["reason"]
    assert cli("build", scaffold, "--platform", "CUDA", env=env, check=False).returncode == 1


def test_an_absent_library_fails_only_an_operator_that_was_asked_for(scaffold):
    (scaffold / "pyproject.toml").write_text(
        '[tool.opforge]\nbuild.needs = ["absent"]\ndeps.absent.library = "libabsent.so"'
    )

    def status(*arguments):
        done = cli("build", scaffold, "--platform=cpu", "--json", *arguments, check=False)
        return json.loads(done.stdout)["targets"][0]["status"], done.returncode

    assert status() == ("skipped", 0)
    assert status("--op=scale_add") == ("failed", 1)


def test_a_kernel_too_new_for_nvcc_fails_only_if_it_was_asked_for(scaffold, tmp_path, monkeypatch):
    env = {"CUDA_HOME": Machine(tmp_path / "machine", monkeypatch).cuda("11.8.89")}
    write(scaffold / "src/myops/scale_add", {"build.toml": 'cuda.archs = ["sm_90a"]'})

    def status(*arguments):
        arguments += ("--platform=cuda", "--arch=sm_90", "--json")
        done = cli("build", scaffold, *arguments, env=env, check=False)
        (target,) = json.loads(done.stdout)["targets"]
        assert "sm_90a needs CUDA 12" in target["reason"]
        return target["status"], done.returncode

    assert status() == ("skipped", 0)
    assert status("--op=scale_add") == ("failed", 1)


def test_cxx_may_hold_flags(scaffold, monkeypatch):
    answering(scaffold, "", "FACTOR")
    monkeypatch.setenv("CXX", "ccache c++ -DFACTOR=9")

    assert answer(scaffold) == 9


def test_max_jobs_limits_the_compilers_that_run_at_once(scaffold, tmp_path):
    add_operator(answering(scaffold, answer="1"), "second")
    busy = tmp_path / "busy"
    compiler = wrapper(tmp_path, f'mkdir {busy} && c++ "$@" && rmdir {busy}')

    built = cli("build", scaffold, "--platform", "cpu", env={"CXX": compiler, "MAX_JOBS": " 1 "})

    assert built.stdout.count("built") == 2


def test_the_job_count_respects_free_memory(tmp_path, monkeypatch):
    gib = 1 << 30
    monkeypatch.setenv("MAX_JOBS", "16")
    assert [job_count(gib, free) for free in (None, 99 * gib, 3 * gib, 0)] == [16, 16, 3, 1]

    write(tmp_path, {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:    8388608 kB\n"})
    write(tmp_path / "sys/fs/cgroup", {"memory.max": "max\n", "memory.stat": f"anon {gib}\n"})
    assert free_memory_bytes(tmp_path) == 8 * gib
    write(tmp_path / "sys/fs/cgroup", {"memory.max": f"{3 * gib}\n"})
    assert free_memory_bytes(tmp_path) == 2 * gib

    monkeypatch.setenv("MAX_JOBS", "many")
    with pytest.raises(opforge.Error, match="MAX_JOBS"):
        job_count(gib, None)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--platform", "cdua"], 1, "did you mean 'cuda'"),
        (["--op", "scaleadd"], 1, "did you mean 'scale_add'"),
        (["--arch", "hopper; ls"], 1, "'hopper; ls' is not an architecture"),
        (["--no-such-flag"], 2, "--no-such-flag"),
    ],
)
def test_a_wrong_argument_is_named(scaffold, arguments, status, message):
    done = cli("build", *arguments, cwd=scaffold / "src", check=False)

    assert done.returncode == status
    assert message in done.stderr


def test_importing_and_building_load_no_framework(scaffold):
    program = """
        import sys, opforge
        from opforge import ops
        from opforge.cli.app import make_app
        make_app()(["build", sys.argv[1], "--platform", "cpu"], standalone_mode=False)
        print({"torch", "triton", "mindspore", "transformers", "numpy"} & set(sys.modules))
    """
    assert python(program, scaffold).stdout.splitlines()[-1] == "set()"
