"""What goes into a wheel and an sdist, and what stops them."""

import hashlib
import shutil
import tarfile
import zipfile

import pytest

from opforge.packaging import backend
from support import edit, python, write
from support.wheels import build_wheel, inside, manifest_of, names, unpack

KERNELS = "src/myops/scale_add"


@pytest.fixture
def no_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "absent"))


@pytest.fixture
def pure(scaffold):
    """A project with nothing to compile."""
    for name in ("cpu.cc", "gpu.cu"):
        (scaffold / KERNELS / name).unlink()
    edit(scaffold / "pyproject.toml", 'require = ["cpu"]', "")
    return scaffold


def refusal(project, **settings):
    with pytest.raises(SystemExit) as stop:
        build_wheel(project, **settings)
    assert not list(project.glob("dist/*"))
    return stop.value.code


def build_sdist(project):
    with inside(project):
        return project / "dist" / backend.build_sdist("dist")


def test_one_wheel_holds_both_platforms_and_comes_out_the_same_from_its_sdist(
    scaffold, tmp_path, monkeypatch
):
    monkeypatch.setenv("CCACHE_DISABLE", "1")
    # nvcc names an anonymous namespace after the folder that it builds in, unless told not to.
    edit(scaffold / KERNELS / "gpu.cu", "namespace gpu =", "namespace {\nnamespace gpu =")
    edit(scaffold / KERNELS / "gpu.cu", "OPFORGE_KERNEL(", "}\nOPFORGE_KERNEL(")
    settings = {"platforms": "cpu,cuda", "archs": "9.0"}
    wheel = build_wheel(scaffold, **settings)

    assert wheel.name.startswith("myops-0.1.0-py3-none-manylinux_2_")
    manifest = manifest_of(wheel)
    assert manifest["format"] == 1
    listed = [(e["platform"], e["archs"], e["abi_version"]) for e in manifest["libraries"]]
    assert listed == [("cpu", [], 1), ("cuda", ["sm_90"], 1)]
    for entry in manifest["libraries"]:
        data = zipfile.ZipFile(wheel).read(f"myops/{entry['path']}")
        assert entry["digest"] == f"sha256:{hashlib.sha256(data).hexdigest()}"

    shutil.unpack_archive(build_sdist(scaffold), tmp_path / "some où $else", filter="data")
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "another-cache"))
    again = build_wheel(tmp_path / "some où $else/myops-0.1.0", **settings)
    assert manifest_of(again) == manifest
    assert again.read_bytes() == wheel.read_bytes()


def test_building_imports_no_framework(scaffold):
    code = """
        import sys
        from opforge.packaging import backend
        backend.build_wheel("dist", {"platforms": "cpu"})
        print(sorted({"torch", "triton", "mindspore", "numpy"} & set(sys.modules)))
    """
    assert python(code, cwd=scaffold).stdout == "[]\n"


def test_an_absent_optional_platform_is_skipped_with_its_reason(scaffold, no_nvcc, capsys):
    manifest = manifest_of(build_wheel(scaffold))

    assert "skipped cuda: CUDA_HOME is" in capsys.readouterr().err
    assert "cuda" not in [entry["platform"] for entry in manifest["libraries"]]
    (skip,) = [entry for entry in manifest["skipped"] if entry["platform"] == "cuda"]
    assert skip["reason"].startswith("CUDA_HOME is ...")  # Less this machine's path.


@pytest.mark.parametrize("asked", ["in the project", "on the command line", "in the environment"])
def test_an_absent_required_platform_stops_the_build(scaffold, no_nvcc, monkeypatch, asked):
    if asked == "in the project":
        edit(scaffold / "pyproject.toml", '["cpu"]', '["cpu", "cuda"]')
    elif asked == "in the environment":
        monkeypatch.setenv("OPFORGE_WHEEL_PLATFORMS", " CUDA, cpu ")
    message = refusal(scaffold, **{"platforms": ["cuda"]} if "line" in asked else {})
    assert "no wheel was made, because cuda failed" in message
    assert "CUDA_HOME" in message


def test_a_required_platform_without_a_kernel_stops_the_build(pure):
    assert "cpu is required, and myops has no kernel for it" in refusal(pure, platforms="cpu")


def test_a_compile_error_on_an_optional_platform_is_no_skip(scaffold, capsys):
    (scaffold / KERNELS / "gpu.cu").write_text("#error no such warp\n")

    message = refusal(scaffold)

    assert "cuda" in message.splitlines()[0]
    assert "no such warp" in message
    assert "skipped cuda" not in capsys.readouterr().err


def test_a_stale_library_is_never_packed(scaffold, tmp_path, no_nvcc):
    first = build_wheel(scaffold, tmp_path / "first", platforms="cpu")
    unpack(first, scaffold / "src")  # As if the wheel had been installed over its sources.
    write(scaffold, {"src/myops/_opforge/cuda/scale_add.so": "left from another day"})

    edit(scaffold / KERNELS / "cpu.cc", "+ y[i]", "- y[i]")
    second = build_wheel(scaffold, tmp_path / "second", platforms="cpu")
    assert [name for name in names(second) if name.endswith(".so")] == [
        "myops/_opforge/cpu/scale_add.so"
    ]
    assert manifest_of(second)["libraries"] != manifest_of(first)["libraries"]

    edit(scaffold / KERNELS / "cpu.cc", "- y[i]", "- z[i]")
    assert "cannot build scale_add for cpu" in refusal(scaffold, platforms="cpu")


def test_a_project_without_kernels_is_a_wheel_for_any_machine(pure):
    assert build_wheel(pure).name == "myops-0.1.0-py3-none-any.whl"


def test_a_broken_contract_stops_the_build_even_without_kernels(pure):
    edit(pure / KERNELS / "op.py", "def scale_add(", "def other(")
    assert "op.py" in refusal(pure)


def test_a_flat_layout_under_another_name_with_hatch_settings(pure):
    (pure / "src/myops").rename(pure / "myops")
    write(pure, {"myops/about.py": '__version__ = "2.5"\n', "myops/secret.h": ""})
    settings = """
        [project]
        name = "My.Kernels"
        dynamic = ["version"]
        dependencies = ["opforge @ git+https://example.invalid/opforge@v1"]
        [tool.opforge]
        package = "myops"
        [tool.hatch]
        version.path = "myops/about.py"
        build.targets.wheel.exclude = ["*.h"]
    """
    wheel = build_wheel(write(pure, {"pyproject.toml": settings}))

    assert wheel.name == "my_kernels-2.5-py3-none-any.whl"
    assert "myops/scale_add/op.py" in names(wheel)
    assert "myops/secret.h" not in names(wheel)


def test_settings_saved_by_a_windows_editor_give_the_same_wheel(pure, tmp_path):
    clean = build_wheel(pure, tmp_path / "clean")
    path = pure / "pyproject.toml"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert build_wheel(pure).read_bytes() == clean.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_gitignore_in_another_encoding_is_named(pure, encoding):
    (pure / ".gitignore").write_text("# café\n*.so\n", encoding=encoding)
    assert "save .gitignore" in refusal(pure)


def test_the_sdist_leaves_out_environments_and_earlier_output(scaffold):
    junk = ["env/pyvenv.cfg", "env/lib/torch.py", "build/x.o", "myops-0.0.1-py3-none-any.whl"]
    write(scaffold, dict.fromkeys([*junk, "include/common.h"], ""))
    with tarfile.open(build_sdist(scaffold)) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert packed >= {"pyproject.toml", "include/common.h", f"{KERNELS}/gpu.cu"}
    assert not packed & set(junk)


def test_an_ignored_operator_or_kernel_is_not_silently_lost(scaffold):
    (scaffold / ".gitignore").write_text("scale_*/\n")
    assert "op.py would be left out of the wheel" in refusal(scaffold)
    (scaffold / ".gitignore").write_text("*.cu\n")
    with pytest.raises(SystemExit, match=r"gpu\.cu would be left out of the sdist"):
        build_sdist(scaffold)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"platform": "cpu"}, "did you mean 'platforms'?"),
        ({"platforms": "cdua"}, "did you mean 'cuda'?"),
        ({"platforms": "cpu", "archs": "sm_90"}, "'sm_90' is not an architecture of cpu"),
    ],
)
def test_a_wrong_setting_is_refused(scaffold, settings, message):
    assert message in refusal(scaffold, **settings)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('version = "0.1.0"', "", "version"), ("[tool.opforge]", "[tool.other]", "[tool.opforge]")],
)
def test_a_faulty_pyproject_gets_a_message(pure, old, new, message):
    edit(pure / "pyproject.toml", old, new)
    assert message in refusal(pure)


def test_depending_on_opforge_by_name_alone_draws_a_warning(pure, capsys):
    edit(pure / "pyproject.toml", "dependencies = []", 'dependencies = ["OpForge>=0.1"]')
    build_wheel(pure)
    assert "stranger's package" in capsys.readouterr().err


def test_a_plugin_is_skipped_where_mindspore_is_absent(pure, capsys, monkeypatch):
    monkeypatch.delenv("MINDSPORE_ROOT", raising=False)
    write(pure, {"passes/fold.cc": "#error never compiled\n"})
    with (pure / "pyproject.toml").open("a") as file:
        file.write('[tool.opforge.plugins.fold]\nsources = ["passes/fold.cc"]\n')
        file.write('passes = { Fold = "pattern" }\n')

    manifest = manifest_of(build_wheel(pure))

    assert "skipped the plugin fold" in capsys.readouterr().err
    assert manifest["settings"]["plugins"]["fold"]["passes"] == {"Fold": "pattern"}
