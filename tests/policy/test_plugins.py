import json
import sys

import pytest
import torch

import opforge
from opforge import ops
from support import cli, python, run, write
from support.building import KERNEL, build
from support.docs import fences

X = torch.randn(2, 8)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The manual's plugin, installed by pip, and the environment in which Python finds it."""
    root = tmp_path_factory.mktemp("plugin")
    write(root / "acme", {info[1]: text for info, text in fences("docs/plugins.md") if info[1:]})
    write(
        root / "site",
        {
            "halfway.py": """
                import opforge
                opforge.register("rms_norm", "vendor.halfway", print, platform="cpu")
                import a_missing_driver
            """,
            "by_name.py": """
                import opforge
                def start():
                    opforge.register("rope_matrix", "portable.named", print)
            """,
        },
    )
    options = ("--no-build-isolation", "--no-deps", "--no-index", "--target", root / "site")
    run(sys.executable, "-m", "pip", "install", *options, root / "acme")
    return {"PYTHONPATH": root / "site", "OPFORGE_PLUGINS": " halfway , by_name:start"}


def test_an_installed_plugin_runs_in_python_and_native_code_beside_a_broken_one(installed):
    program = """
        import torch, opforge
        for x in torch.randn(3, 8), torch.randn(3, 8).double(), torch.randn(3, 8).bfloat16():
            with opforge.trace() as calls:
                got = opforge.ops.rms_norm(x, x[0])
            torch.testing.assert_close(got, torch.rms_norm(x, (8,), x[0], 1e-6))
            print(calls[0].impl)
    """
    done = python(program, env=installed)

    assert done.stdout.split() == ["vendor.acme", "vendor.acme_wide", "vendor.cpu"]
    assert "the plugin halfway did not load" in done.stderr


def test_list_shows_plugins_and_their_errors(installed, tmp_path):
    report = json.loads(cli("list", "--json", env=installed, cwd=tmp_path).stdout)

    assert {plugin["name"]: plugin["error"] for plugin in report["plugins"]} == {
        "acme": None,
        "halfway": "ModuleNotFoundError: No module named 'a_missing_driver'",
        "by_name:start": None,
    }
    ids = {each["impl"] for op in report["operators"] for each in op["implementations"]}
    assert {"vendor.acme", "portable.named"} <= ids and "vendor.halfway" not in ids
    assert "a_missing_driver" in cli("list", env=installed, cwd=tmp_path).stdout


def test_registering_late_takes_effect_on_the_next_call():
    ops.rms_norm(X, X[0])

    for value in (1.0, 2.0):  # The second replaces the first.
        opforge.register(
            "rms_norm", "vendor.late", lambda x, *_, v=value: x * 0 + v, platform="cpu"
        )
        assert ops.rms_norm(X, X[0]).unique().item() == value


def test_a_finished_library_can_be_registered_before_its_operator_loads(scaffold):
    library = build(scaffold).path
    (scaffold / KERNEL).unlink()
    opforge.register("later::scale_add", "vendor.shipped", library, platform="cpu")
    (scaffold / "src/myops").rename(scaffold / "src/later")
    (scaffold / "pyproject.toml").write_text('tool.opforge.package = "later"')

    with opforge.trace() as calls:
        assert torch.equal(opforge.load(scaffold).scale_add(X, X), 2 * X)
    assert calls[0].impl == "vendor.shipped"


@pytest.mark.parametrize(
    ("arguments", "platform", "message"),
    [
        (("rmsnorm", "vendor.a", print), "cpu", "did you mean 'rms_norm'"),
        (("rms_norm", "acme", print), "cpu", "vendor.NAME or portable.NAME"),
        (("rms_norm", "vendor.a", print), None, "need platform="),
        (("rms_norm", "vendor.a", print), "cdua", "did you mean 'cuda'"),
        (("rms_norm", "vendor.a", "absent.cc"), "cpu", "there is no file"),
    ],
)
def test_a_bad_registration_raises(arguments, platform, message):
    with pytest.raises(opforge.Error, match=message):
        opforge.register(*arguments, platform=platform)
