"""Settings files: as people save them, and with mistakes in them."""

import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import opforge
from opforge import platforms
from opforge.build.builder import Builder
from opforge.build.kernel import KernelRequest
from opforge.frameworks.mindspore.passes.settings import read_plugins
from opforge.project.model import open_project
from opforge.project.pyproject import nearest_pyproject
from support import cli
from support.wheels import build_wheel

FLAGS = b'[tool.opforge.build]\nflags = ["-DNAME=%s"]\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tool.opforge]\nrequires = ["cpu"]', "did you mean 'require'"),
        ('[tool.opforge.build]\nflags = "-O2"', "not a list of strings"),
        ("[tool.opforge.build.cdua]", "did you mean 'cuda'"),
        ('[tool.opforge]\npackage = "other"', "has no package other"),
        ("[tool.opforge", "is not valid TOML"),
        ("#" * (2 << 20), "larger than the limit"),
        ("tool = 1", "tool in .* must be a table"),
        ("project = 1\n[tool.opforge]", "project in .* must be a table"),
        ("[project]\nname = 3\n[tool.opforge]", "must be a string"),
        ('[tool.opforge.build]\nflags = ["a\\u0000"]', "NUL"),
        (f'[tool.opforge]\npackage = "{"a" * 300}"', "has no package"),
        ("a = " + "[" * 5000 + "]" * 5000, "too deeply|not valid TOML"),
    ],
    ids=range(12),
)
def test_bad_settings_are_named(scaffold, text, message):
    (scaffold / "pyproject.toml").write_text(text)

    with pytest.raises(opforge.Error, match=message):
        open_project(scaffold)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('[tool.opforge.deps.unused]\nlibary = "libunused.so"', "did you mean 'library'"),
        ('[tool.opforge.env.cdua]\nA = "1"', "did you mean 'cuda'"),
        ("[tool.opforge.env.cuda]\nA = 1.5", "cannot be a variable's value"),
    ],
    ids=["deps", "platform", "value"],
)
def test_a_build_warns_of_a_mistake_in_a_table_that_it_does_not_use(tmp_path, table, message):
    (tmp_path / "myops").mkdir()
    (tmp_path / "pyproject.toml").write_text(f'[tool.opforge]\npackage = "myops"\n{table}')

    said = cli("build", tmp_path).stderr

    assert "warning" in said and message in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_settings_saved_on_windows_read_the_same(scaffold, encoding):
    text = '# café\r\n[tool.opforge.build]\r\nflags = ["-DNAME=é"]\r\n'
    (scaffold / "pyproject.toml").write_bytes(text.encode(encoding))

    assert open_project(scaffold).settings.build.common.flags == ("-DNAME=é",)


@pytest.mark.parametrize("word", ["Größe", "ação", "Müller"])
def test_western_words_saved_on_windows_read_the_same(scaffold, word):
    (scaffold / "pyproject.toml").write_bytes(FLAGS % word.encode("cp1252"))

    assert open_project(scaffold).settings.build.common.flags == (f"-DNAME={word}",)


@pytest.mark.parametrize(
    "comment",
    [
        *(text.encode("gbk") for text in ("中文注释", "亂碼說明")),
        "ビルド設定".encode("shift_jis"),
        "Größe \u2013 ©".encode("cp1252"),
        "é".encode()[:1],
    ],
)
def test_a_comment_in_any_encoding_changes_no_value(scaffold, comment):
    (scaffold / "pyproject.toml").write_bytes(b"# %s\n" % comment + FLAGS % "é算".encode())

    assert open_project(scaffold).settings.build.common.flags == ("-DNAME=é算",)


@pytest.mark.parametrize(
    "value",
    [
        *("算子".encode(encoding) for encoding in ("gbk", "big5", "shift_jis")),
        *("é".encode()[:1], "é".encode()[1:], "算".encode()[:2], b"\xff"),
    ],
)
@pytest.mark.parametrize("file", ["pyproject.toml", "src/myops/scale_add/build.toml"])
def test_damaged_bytes_do_not_become_flags(scaffold, file, value):
    text = FLAGS % value
    (scaffold / file).write_bytes(text if file == "pyproject.toml" else text.partition(b"\n")[2])

    with pytest.raises(opforge.Error, match="save it as UTF-8"):
        open_project(scaffold).operator("scale_add").options(platforms.get("cpu"))


def test_a_folder_of_a_user_who_is_not_here_is_named_in_json(scaffold):
    (scaffold / "pyproject.toml").write_text('tool.opforge.build.include = ["~not_here/include"]')

    done = cli("build", scaffold, "--platform=cpu", "--json", check=False)

    assert (
        "~not_here/include, which is no folder" in json.loads(done.stdout)["targets"][0]["reason"]
    )


def test_a_wrong_hatch_table_is_named(scaffold):
    (scaffold / "pyproject.toml").write_text("tool.opforge = {}\ntool.hatch.build.targets = 1")

    with pytest.raises(SystemExit, match=r"\[tool.hatch.build.targets\] must be a table"):
        build_wheel(scaffold)


BUILD_KEYS = ("flags", "link-flags", "include", "libraries", "library-dirs", "needs", "sources")
BUILD_KEYS += ("cuda.archs",)
KEYS = [
    *("tool", "project", "project.name", "tool.opforge"),
    *(f"tool.opforge.{key}" for key in ("package", "require", "build", "build.cpu", "plugins")),
    *(f"tool.opforge.build.{key}" for key in BUILD_KEYS),
    *(f"tool.opforge.{key}" for key in ("deps", "deps.a", "deps.a.library", "plugins.a")),
]
TEXTS = st.sampled_from(["", " ", "a", "~not_here/a", "a\0", "a" * 5000, "loop", "$", "/"])
VALUES = st.recursive(TEXTS | st.booleans() | st.integers(0, 1), st.lists, max_leaves=2)


@settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from(KEYS), VALUES)
def test_any_value_under_any_key_is_taken_or_explained(scaffold, key, value):
    with contextlib.suppress(FileExistsError):
        (scaffold / "loop").symlink_to("loop")
    more = {"project": "tool.opforge = {}", "tool.opforge.deps": 'tool.opforge.build.needs = ["a"]'}
    lines = [line for start, line in more.items() if key.startswith(start)]
    (scaffold / "pyproject.toml").write_text("\n".join([f"{key} = {json.dumps(value)}", *lines]))

    with contextlib.suppress(opforge.Error):  # Any other exception is the failure.
        nearest_pyproject(scaffold)
        project = open_project(scaffold)
        read_plugins(project)
        Builder().recipe(KernelRequest(project.operator("scale_add"), platforms.get("cpu")))
