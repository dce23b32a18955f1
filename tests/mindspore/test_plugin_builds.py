"""How plugins are built and packed. A small stand-in takes the place of MindSpore's files."""

import ctypes
import json
import os
import shutil
import signal
import sys

import pytest

from opforge.errors import Error
from opforge.frameworks.mindspore.passes.building import build_plugins
from opforge.frameworks.mindspore.passes.installation import Installation, find_installation
from opforge.frameworks.mindspore.passes.packed import pack_plugins, packed_library
from opforge.frameworks.mindspore.passes.settings import read_plugins
from opforge.project.model import open_package, open_project
from support import cli, edit, run, write
from support.building import native, stops_its_compilers
from support.wheels import build_wheel, names, unpack

HASH_HEADER = """
    #include <string>
    #include <type_traits>
    namespace robin_hood {
    namespace detail { template <bool Flat, typename Key> struct Table { enum { flat = Flat }; }; }
    template <typename Key>
    using unordered_set = detail::Table<std::is_nothrow_move_assignable<Key>::value, Key>;
    }
"""
BASE_HEADER = """
    #if ENABLE_FAST_HASH_TABLE
    #include "include/robin_hood.h"
    #endif
    namespace mindspore::opt {
    struct PatternMap { static void Erase(const robin_hood::unordered_set<std::string>&); };
    }
"""
LIBRARY = """
    #include "include/robin_hood.h"
    namespace mindspore::opt {
    using Set = robin_hood::detail::Table<FLAT, std::string>;
    struct PatternMap { static void Erase(const Set&); };
    void PatternMap::Erase(const Set&) {}
    }
"""
# It links only if it agrees with the library on both the string ABI and the layout.
PLUGIN = """
    #include "base/base.h"
    #include "answer.h"
    extern "C" int CreatePlugin() { mindspore::opt::PatternMap::Erase({}); return ANSWER; }
"""
WAYS = {"sources": 'sources = ["passes/*.cc"]', "cmake": 'cmake = "passes"'}
either_way = pytest.mark.parametrize("way", WAYS)


def stand_in(root, version, cxx11, flat):
    hashing = "include/third_party/robin_hood_hashing"
    files = {
        "version.py": f"__version__ = '{version}'\n",
        "include/mindspore/core/include/base/base.h": BASE_HEADER,
        f"{hashing}/include/robin_hood.h": HASH_HEADER,
        "lib/library.cc": LIBRARY,
    }
    flags = [f"-I{hashing}", f"-D_GLIBCXX_USE_CXX11_ABI={cxx11}", f"-DFLAT={flat}"]
    output = ["-Wl,-soname,libmindspore_backend_common.so", "-olib/libmindspore_backend_common.so"]
    run("g++", "-std=c++17", "-shared", "lib/library.cc", *flags, *output, cwd=write(root, files))
    return root


@pytest.fixture(scope="module")
def installations(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mind $pore: é")
    return {
        "2.9.0": stand_in(folder / "old/mindspore", "2.9.0", 0, "false"),
        "2.10.0": stand_in(folder / "new/mindspore", "2.10.0", 1, "true"),
    }


@pytest.fixture
def make(tmp_path, cache, installations, monkeypatch):
    monkeypatch.setenv("MINDSPORE_ROOT", str(installations["2.9.0"]))

    def make(way="sources", more=""):
        table = f'{WAYS[way]}\npasses = {{ One = "pattern" }}\ninclude = ["shared"]\n{more}'
        files = {
            "pyproject.toml": '[project]\nname = "mine"\nversion = "1"\n'
            f"[tool.opforge.plugins.fold]\n{table}",
            "src/mine/__init__.py": "",
            "shared/answer.h": "#define ANSWER 41\n",
            "passes/fold.cc": PLUGIN,
            "passes/CMakeLists.txt": """
                cmake_minimum_required(VERSION 3.16)
                project(fold CXX)
                add_library(fold SHARED fold.cc)
            """,
        }
        return write(tmp_path / "my $project: é", files)

    return make


def build(project):
    (outcome,) = build_plugins(open_project(project))
    return outcome


def load_mindspore_for(outcome):
    assert outcome.status == "built", outcome.reason
    ctypes.CDLL(find_installation().libraries[0])
    return outcome.path


def report(project, *flags, **env):
    done = cli("build", project, "--json", *flags, check=False, env=env)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)["targets"], done.stderr


@either_way
def test_it_matches_each_mindspore_and_follows_edits(make, way, installations, monkeypatch):
    project = make(way)
    ctypes.CDLL(installations["2.9.0"] / "lib/libmindspore_backend_common.so")
    first = build(project)
    assert first.status == "built", first.reason
    assert ctypes.CDLL(first.path).CreatePlugin() == 41
    assert build(project).status == "cached"
    edit(project / "shared/answer.h", "41", "42")
    assert ctypes.CDLL(build(project).path).CreatePlugin() == 42

    monkeypatch.setenv("MINDSPORE_ROOT", str(installations["2.10.0"].parent))
    assert find_installation().abi[-2:] == (True, "flat")
    assert build(project).status == "built"


@either_way
def test_a_header_that_now_comes_first_counts(make, way):
    project = make(way)
    assert [build(project).status for _ in range(2)] == ["built", "cached"]
    write(project, {"passes/answer.h": "#define ANSWER 43"})
    assert ctypes.CDLL(load_mindspore_for(build(project))).CreatePlugin() == 43


def test_an_archive_that_cmake_links_counts(make, tmp_path):
    project = make("cmake")
    write(project, {"shared/answer.h": "int k();\n#define ANSWER k()"})
    with (project / "passes/CMakeLists.txt").open("a") as file:
        file.write(f"target_link_libraries(fold -L{tmp_path}/first -L{tmp_path}/second k)")
    for folder, value in (("second", 1), ("second", 2), ("first", 3)):
        native(tmp_path / folder / "libk.a", f"int k() {{ return {value}; }}")
        assert ctypes.CDLL(load_mindspore_for(build(project))).CreatePlugin() == value


def test_never_forbids_building_a_plugin_and_takes_a_cached_one(make, monkeypatch):
    project = make()
    with monkeypatch.context() as patch:
        patch.setenv("OPFORGE_BUILD", "never")
        assert build(project).reason.endswith(f"build '{project}' --platform mindspore")
    build(project)
    monkeypatch.setenv("OPFORGE_BUILD", "never")
    monkeypatch.setattr("subprocess.Popen", None)
    assert build(project).status == "cached"


@pytest.mark.parametrize(
    ("way", "ending"),
    [("sources", signal.SIGINT), ("cmake", signal.SIGTERM), ("cmake", signal.SIGINT)],
)
def test_a_terminated_build_stops_its_compilers(make, tmp_path, way, ending):
    command = [sys.executable, "-m", "opforge", "build"]
    stops_its_compilers(command, make(way), tmp_path, ending, deaf=way != "cmake")


@either_way
def test_building_twice_gives_the_same_bytes(make, way, tmp_path, monkeypatch):
    project = make(way)
    edit(project / "shared/answer.h", "41", "__FILE__[ANSWER_AT]\nvolatile int ANSWER_AT;")
    monkeypatch.setenv("CCACHE_DISABLE", "1")
    first = build(project).path.read_bytes()
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "another"))
    assert build(project).path.read_bytes() == first


def test_cmake3_serves_and_a_missing_tool_is_no_skip(make, tmp_path, monkeypatch):
    project, tools = make("cmake"), tmp_path / "bin"
    tools.mkdir()
    cmake = shutil.which("cmake")
    for name in ("c++", "as", "ld", "ninja", "make"):
        if path := shutil.which(name, path=f"{os.environ['PATH']}:{sys.prefix}/bin"):
            (tools / name).symlink_to(path)
    monkeypatch.setenv("PATH", str(tools))
    missing = build(project)
    assert missing.status == "failed" and "neither cmake nor cmake3" in missing.reason
    (tools / "cmake3").symlink_to(cmake)
    assert build(project).status == "built"
    (tools / "c++").unlink()
    assert build(project).status == "cached"
    edit(project / "shared/answer.h", "41", "42")
    assert build(project).status == "failed"


def test_an_absent_or_other_mindspore_is_a_skip(make):
    project = make(more='mindspore = ">=2.10"')
    for env, reason in [({}, ">=2.10, and this is 2.9.0"), ({"MINDSPORE_ROOT": None}, "not inst")]:
        status, (target,), _ = report(project, **env)
        assert (status, target["status"], target["platform"]) == (0, "skipped", "mindspore")
        assert reason in target["reason"]
    assert pack_plugins(open_project(project)) == {}
    status, (target,), _ = report(project, "--platform", "mindspore")
    assert (status, target["status"]) == (1, "failed")
    assert report(project, "--platform", "cpu")[:2] == (0, [])


def test_a_wrong_root_is_a_failure(make, tmp_path):
    status, (target,), _ = report(make(), MINDSPORE_ROOT=tmp_path)
    assert (status, target["status"]) == (1, "failed") and "holds no MindSpore" in target["reason"]


@either_way
def test_a_compile_error_fails_and_leaves_no_old_output(make, way, tmp_path):
    project, output = make(way, "optional = true"), tmp_path / "out/libmine.so"
    kept = write(tmp_path / "objects", {"notes": "mine"})
    env = {"MS_SO_OUTPUT": output, "MS_PLUGIN_BUILD_DIR": kept}
    status, (target,), _ = report(project, **env)
    assert (status, target["status"], target["path"]) == (0, "built", str(output))
    assert output.is_file() and any(kept.rglob("*.o"))

    edit(project / "passes/fold.cc", "return ANSWER", "return undeclared")
    status, (target,), stderr = report(project, **env)
    assert (status, target["status"]) == (1, "failed")
    assert f"{project}/passes/fold.cc:3" in stderr and "'undeclared' was not declared" in stderr
    assert not output.exists() and (kept / "notes").read_text() == "mine"


def test_an_unusable_ccache_is_passed_over(make, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "file/ccache"))
    assert build(make()).status == "built"


def test_the_output_may_be_a_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("MS_SO_OUTPUT", str(tmp_path / "out"))
    assert build(make()).path == tmp_path / "out/libfold.so"


def test_a_library_that_is_no_plugin_fails(make):
    project = make()
    edit(project / "passes/fold.cc", "CreatePlugin", "Other")
    assert "EXPORT_CUSTOM_PASS_PLUGIN" in build(project).reason


def test_only_an_optional_plugin_may_fail_in_a_wheel(make, installations, tmp_path, capsys):
    project = make(more="optional = true")
    assert build(project).status == "built"
    edit(project / "passes/fold.cc", "return ANSWER", "return undeclared")
    wheel = build_wheel(project)
    assert not [name for name in names(wheel) if "plugins" in name]
    warning = capsys.readouterr().err
    assert "WARNING: the optional plugin fold FAILED" in warning and "undeclared" in warning
    installed = open_package("mine", unpack(wheel, tmp_path / "a/b/site") / "mine")
    with pytest.raises(Error, match="was left out of its wheel"):
        packed_library(installed, read_plugins(installed)["fold"], find_installation())

    edit(project / "pyproject.toml", "optional = true", "")
    with pytest.raises((Error, SystemExit), match=r"(?s)no wheel was made.*undeclared"):
        build_wheel(project)


def test_a_packed_plugin_is_refused_by_another_mindspore(make, installations, tmp_path):
    installed = open_package("mine", unpack(build_wheel(make()), tmp_path / "a/b/site") / "mine")
    plugin = read_plugins(installed)["fold"]
    library = packed_library(installed, plugin, find_installation())
    with pytest.raises(Error, match=r"another MindSpore\n.*2\.9\.0.*node.*\n.*2\.10\.0.*flat"):
        packed_library(installed, plugin, Installation(installations["2.10.0"]))
    library.write_bytes(library.read_bytes()[:-1])
    with pytest.raises(Error, match="is damaged"):
        packed_library(installed, plugin, find_installation())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sources", "source", "did you mean 'sources'"),
        ("include", 'cmake = "passes"\ninclude', "in one way"),
        ('"pattern"', '"full_graph"', "did you mean 'full-graph'"),
        ('{ One = "pattern" }', '["One"]', "passes = { FoldAddNeg"),
        ("include", 'mindspore = "2.9"\ninclude', "not a range of versions"),
        ("include", 'optional = "yes"\ninclude', "optional = true"),
        ("plugins.fold", 'plugins."../fold"', "cannot be a plugin's name"),
    ],
)
def test_wrong_settings_are_explained(make, old, new, message):
    project = make()
    edit(project / "pyproject.toml", old, new)
    with pytest.raises(Error, match=message):
        build(project)
