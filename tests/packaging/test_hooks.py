"""An operator joins a package that has an extension and a back end of its own."""

import json
import shutil
import tarfile

import pytest
import torch

import opforge
from opforge.packaging.contents import build_inputs, operator_modules
from opforge.project.model import open_project
from support import REPOSITORY, cli, edit, python, run, write
from support.building import answering, configure, use_factor
from support.docs import fences
from support.wheels import bare_machine, build_wheel, manifest_of, names, unpack

OLD = """
    #include <Python.h>
    static struct PyModuleDef old = {PyModuleDef_HEAD_INIT, "_old", "the old extension"};
    PyMODINIT_FUNC PyInit__old(void) { return PyModule_Create(&old); }
"""
USE = """
    import torch, opforge, myops, myops._old
    with opforge.trace() as calls:
        result = myops.scale_add(torch.ones(1), torch.zeros(1)).item()
    print(myops._old.__doc__, result, calls[0].impl)
"""
BACK_ENDS = {"setup.py": "setuptools.build_meta", "CMakeLists.txt": "scikit_build_core.build"}


def with_own_build(project, script):
    """As the manual has it. The kernel needs its settings, and a header outside the package."""
    manual = {info[1]: text for info, text in fences("docs/wheels.md") if info[1:]}
    write(project, {script: manual[script], "old.c": OLD, "include/factor.h": "#define FACTOR BY"})
    edit(project / "pyproject.toml", "opforge.packaging.backend", BACK_ENDS[script])
    use_factor(project, "#include <factor.h>")
    configure(project, flags=["-DBY=3"], include=["include"])
    return project


def build_with(script, hook, project):
    code = f"import {BACK_ENDS[script]} as back_end; print(back_end.{hook}('dist'))"
    # scikit-build-core has CMake search the folder that opforge is installed in.
    env = {"OPFORGE_WHEEL_PLATFORMS": "cpu", "CMAKE_PREFIX_PATH": REPOSITORY / "src"}
    return project / "dist" / python(code, cwd=project, env=env).stdout.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("script", BACK_ENDS)
def test_the_old_extension_and_the_new_kernel_share_a_wheel(scaffold, tmp_path, script):
    with tarfile.open(build_with(script, "build_sdist", with_own_build(scaffold, script))) as sdist:
        sdist.extractall(tmp_path / "sdist", filter="data")
    shutil.rmtree(scaffold)

    wheel = build_with(script, "build_wheel", tmp_path / "sdist/myops-0.1.0")

    assert "-none-any" not in wheel.name and "myops/_operators.pyi" in names(wheel)
    assert [each["path"] for each in manifest_of(wheel)["libraries"]] == [
        "_opforge/cpu/scale_add.so"
    ]
    env = {**bare_machine(tmp_path / "home"), "PYTHONPATH": unpack(wheel, tmp_path / "a/b/site")}
    done = python(USE, env=env)
    assert (done.stdout, done.stderr) == ("the old extension 3.0 vendor.cpu\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("script", BACK_ENDS)
def test_an_editable_install_compiles_no_kernel_and_finds_the_sources(scaffold, tmp_path, script):
    answering(with_own_build(scaffold, script), answer="undeclared")
    site = unpack(build_with(script, "build_editable", scaffold), tmp_path / "site")

    code = f"import site; site.addsitedir('{site}'); import myops._old; print(myops.__all__)"
    assert python(code).stdout == "['scale_add']\n"


def test_setuptools_is_given_the_modules_that_operators_share(scaffold):
    shared = ["group/common.py", "group/twice/op.py", "group/twice/tiles/sizes.py"]
    write(scaffold / "src/myops", dict.fromkeys([*shared, "unrelated/script.py"], ""))
    project = open_project(scaffold)

    for files in (operator_modules(project), build_inputs(project)):
        assert {project.root / name for name in shared} <= set(files)
        assert project.root / "unrelated/script.py" not in files


def test_setuptools_makes_no_wheel_without_a_required_kernel(scaffold):
    answering(with_own_build(scaffold, "setup.py"), answer="undeclared")
    edit(scaffold / "setup.py", 'ext_modules=[Extension("myops._old", ["old.c"])],', "")

    code = "import setuptools.build_meta as back_end; back_end.build_wheel('dist')"
    done = python(code, cwd=scaffold, env={"OPFORGE_WHEEL_PLATFORMS": "cpu"}, check=False)

    assert done.returncode == 1 and not list(scaffold.glob("dist/*.whl"))
    assert "'undeclared' was not declared" in done.stderr and "Traceback" not in done.stderr


def test_into_writes_what_a_wheel_holds_and_leaves_nothing_stale(scaffold, tmp_path):
    package = write(tmp_path / "out/myops", {"_opforge/cpu/gone.so": "", "mine.py": ""})
    answering(scaffold, answer="1")

    done = cli("build", scaffold, "--into", package, "--platform=cpu", "--json")

    (target,) = json.loads(done.stdout)["targets"]
    assert target["path"] == f"{package}/_opforge/cpu/scale_add.so"
    packed = unpack(build_wheel(scaffold, platforms="cpu"), tmp_path / "site") / "myops"
    run("diff", "-r", package / "_opforge", packed / "_opforge")

    answering(scaffold, answer="undeclared")
    assert cli("build", scaffold, "--into", package, "--platform=cpu", check=False).returncode == 1
    assert [path.name for path in package.iterdir()] == ["mine.py"]


@pytest.fixture
def installed(scaffold, tmp_path):
    """The package as a back end that knows nothing of opforge would install it."""
    site = write(tmp_path / "a/b/site", {"myops-0.1.0.dist-info/RECORD": ""})
    return shutil.copytree(scaffold / "src/myops", site / "myops")


def call(package, monkeypatch, name="scale_add"):
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.chdir(package.parent.parent)
    return getattr(opforge.load("myops"), name)(torch.ones(1), torch.ones(1)).item()


def test_a_package_that_lost_its_kernels_says_so(installed, monkeypatch, fallbacks):
    for name in ("cpu.cc", "gpu.cu"):
        (installed / "scale_add" / name).unlink()

    assert call(installed, monkeypatch) == 2
    assert "installed without opforge's build" in fallbacks.pop()


def test_a_package_that_lost_its_settings_says_so(installed, monkeypatch):
    (installed / "scale_add/cpu.cc").write_text("int factor = FACTOR;")

    with pytest.raises(opforge.Error, match=r"(?s)FACTOR.*none of its \[tool.opforge\] settings"):
        call(installed, monkeypatch)


def test_an_operator_that_is_newer_than_the_manifest_says_so(
    scaffold, installed, monkeypatch, fallbacks
):
    cli("build", answering(scaffold, answer="1"), "--into", installed, "--platform=cpu")
    for path in shutil.copytree(installed / "scale_add", installed / "newer").glob("*.py"):
        edit(path, "scale_add", "newer")

    assert call(installed, monkeypatch, "newer") == 2
    assert "has a manifest from before newer" in fallbacks.pop()


@pytest.mark.parametrize(
    ("file", "text", "refused"),
    [
        ("setup.py", "setup(\n    ext_modules=[CppExtension('a', ['a.cc'])])", True),
        ("setup.py", "options['ext_modules'] = found", True),
        ("pyproject.toml", '[tool.setuptools]\next-modules = [{ name = "a" }]', True),
        ("pyproject.toml", "[tool.scikit-build]", True),
        ("setup.py", "setup(ext_modules=[])  # It had ext_modules once.", False),
    ],
)
def test_our_back_end_drops_no_extension(scaffold, file, text, refused):
    with (answering(scaffold, answer="1") / file).open("a") as opened:
        print(f"\n{text}", file=opened)

    if refused:
        with pytest.raises(
            SystemExit, match="has extensions, which opforge's back end would leave"
        ):
            build_wheel(scaffold, platforms="cpu")
    else:
        assert build_wheel(scaffold, platforms="cpu").exists()
