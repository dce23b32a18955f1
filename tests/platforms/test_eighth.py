"""A separate package adds a platform through its entry point."""

import json

import pytest

from opforge.errors import Error
from opforge.platforms import Platform
from support import cli, python, write
from support.docs import blocks

PAGE = "docs/platforms.md"


def install(site, module, entry="acme = acme_opforge:Acme"):
    files = {
        "acme_opforge.py": module,
        "acme_opforge-1.0.dist-info/METADATA": "Name: acme-opforge\nVersion: 1.0\n",
        "acme_opforge-1.0.dist-info/entry_points.txt": f"[opforge.platforms]\n{entry}\n",
    }
    return {"PYTHONPATH": write(site, files)}


def test_the_manuals_platform_builds_and_is_reported(scaffold, tmp_path):
    assert 'acme = "acme_opforge:Acme"' in blocks(PAGE, "toml")[0]
    env = install(tmp_path / "site", blocks(PAGE, "python")[0])
    compiler = write(tmp_path / "sdk", {"bin/acmecc": '#!/bin/sh\nexec g++ "$@"\n'}) / "bin/acmecc"
    compiler.chmod(0o755)
    env["ACME_HOME"] = tmp_path / "sdk"
    folder = scaffold / "src/myops/scale_add"
    (folder / "cpu.cc").rename(folder / "acme.cc")

    built = cli("build", scaffold, "--platform", "acme", "--json", env=env)
    report = json.loads(cli("doctor", "--json", env=env).stdout)

    (target,) = json.loads(built.stdout)["targets"]
    assert (target["platform"], target["status"]) == ("acme", "built")
    assert len(report["platforms"]) == 8
    assert report["platforms"][-1]["compiler"] == str(compiler)


def test_an_added_platform_can_claim_torch_cuda(tmp_path):
    module = """
        from opforge.platforms.rocm import Rocm

        class Acme(Rocm):
            name = "acme"

            def recognises(self, torch):
                return "+acme" in torch.__version__
    """
    code = """
        from types import SimpleNamespace as Fake
        from opforge import platforms

        for version in ("2.11.0+acme", "2.11.0+cu130"):
            torch = Fake(__version__=version, version=Fake(cuda="13.0", hip=None))
            known = platforms.known().values()
            print(*(p.name for p in known if p.torch_device == "cuda" and p.drives(torch)))
    """

    assert python(code, env=install(tmp_path, module)).stdout == "acme\ncuda\n"


def test_a_broken_package_costs_only_its_own_platform(tmp_path):
    entries = "acme = acme_opforge:Acme\ncuda = acme_opforge:Acme\nodd = os:sep"
    env = install(tmp_path, "import acme_driver", entries)

    report = json.loads(cli("doctor", "--json", "--require", "cpu", env=env).stdout)
    refused = cli("env", "--platform", "acme", env=env, check=False)

    reasons = [f["summary"] for f in report["findings"] if f["kind"] == "platform-not-loaded"]
    assert len(report["platforms"]) == 7
    for reason, expected in zip(reasons, ("acme_driver", "already", "not a subclass"), strict=True):
        assert expected in reason
    assert refused.returncode == 1
    assert "No module named 'acme_driver'" in refused.stderr


def test_a_platform_need_not_know_pytorch(tmp_path):
    module = """
        from opforge.platforms import Platform

        class Acme(Platform):
            name, sources, dlpack_device = "acme", ("acme.cc",), 12
            toolchain = compile_command = None
    """
    code = """
        from opforge import platforms

        acme = platforms.get("acme")
        print(acme.torch_device, acme.torch_package, acme.drives(None))
    """

    assert python(code, env=install(tmp_path, module)).stdout == "None None False\n"


def test_a_platform_that_names_a_device_must_give_its_streams():
    class Streamless(Platform):
        torch_device = "streamless"
        toolchain = compile_command = None

    with pytest.raises(Error, match="Streamless sets torch_device, and lacks open_torch_device"):
        Streamless().open_torch_device(None, 0)


def test_reading_the_released_hooks_neither_imports_pytorch_nor_misses_its_import():
    code = """
        import sys
        import opforge.ops
        from opforge.platforms.ascend import Ascend

        print(Ascend.torch_device, Ascend().torch_package, "torch" in sys.modules)
        import torch
        print(hasattr(torch.ops.opforge, "rms_norm"))
    """

    assert python(code).stdout == "npu torch_npu False\nTrue\n"
