"""Registers a project's graph-pass plugin, once a child process has survived it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import mindspore as ms

from opforge.digests import file_digest, key_of
from opforge.errors import Error, check_known, suggestion
from opforge.folders import cache_root
from opforge.frameworks.mindspore import trial
from opforge.frameworks.mindspore.passes.building import build_plugin, check_version
from opforge.frameworks.mindspore.passes.installation import Installation
from opforge.frameworks.mindspore.passes.packed import packed_library
from opforge.frameworks.mindspore.passes.settings import Plugin, read_plugins
from opforge.platforms.process import captured
from opforge.platforms.tools import ending
from opforge.progress import say
from opforge.project.model import Project

DEVICES = ("all", "cpu", "gpu", "ascend")
TRIAL_TIMEOUT_S = 300
_LOG_PREFIX = re.compile(r"^\[(?:ERROR|CRITICAL)\] .*?\[[^\]]*:\d+\] (?:\w+\] )?")

_lock = threading.Lock()
_registered: dict[tuple[str, str], tuple[str, str]] = {}


def register(project: Project, name: str, device: str) -> Path:
    plugins = read_plugins(project)
    if name not in plugins:
        fix = suggestion(name, plugins) or "declare it under [tool.opforge.plugins]"
        raise Error(f"{project.package} has no plugin {name!r}", fix=fix)
    check_known([device := device.lower()], DEVICES, "{} is not a device of MindSpore")
    plugin = plugins[name]
    # The MindSpore that is running, whatever MINDSPORE_ROOT says.
    installation = Installation(Path(ms.__file__).resolve().parent)
    check_version(plugin, installation)
    if project.home is None:
        library = packed_library(project, plugin, installation)
    else:
        built = build_plugin(
            project, plugin, installation, lambda _: say(f"building the plugin {name} ...")
        ).path
        assert built is not None
        library = built

    identity = key_of(file_digest(library), plugin.passes, installation.root, installation.abi)
    with _lock:
        if (earlier := _registered.get((project.package, name))) is None:
            _try_once(plugin, library, identity)
            if refused := trial.register(str(library), plugin.passes, device):
                raise Error(f"MindSpore refused the pass {refused} of {library}; its log says why")
            _registered[project.package, name] = identity, device
        elif earlier != (identity, device):
            raise Error(
                f"the plugin {name} is registered already, with other code or for another device",
                fix="start a new process: MindSpore cannot unload a plugin",
            )
    return library


def _try_once(plugin: Plugin, library: Path, identity: str) -> None:
    """A trial costs an import of MindSpore, so a passed one is remembered where that is allowed."""
    passed = cache_root() / "plugins" / f"{identity}.passed"
    if os.path.exists(passed):
        return
    if problem := _run_trial(plugin, library):
        raise Error(
            f"the plugin {plugin.name} failed a trial with MindSpore {ms.__version__}, "
            "so it was not registered",
            found=problem,
            fix="check its passes' names and code, and that its own flags leave "
            "_GLIBCXX_USE_CXX11_ABI and ENABLE_FAST_HASH_TABLE alone",
        )
    with contextlib.suppress(OSError):
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def _run_trial(plugin: Plugin, library: Path) -> str | None:
    # MS_ROLE would have the child join the parent's cluster, and a cached graph meets no pass.
    unwanted = ("MS_ROLE", "MS_COMPILER_CACHE_ENABLE")
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    # Run as a script, the trial would find its neighbours before the modules that it means.
    start = f"import runpy; runpy.run_path({trial.__file__!r}, run_name='__main__')"
    environment["GLOG_logtostderr"] = "1"
    command = [sys.executable, "-c", start, str(library), json.dumps(plugin.passes)]
    with tempfile.TemporaryDirectory() as folder:  # MindSpore leaves its dumps where it runs.
        try:
            status, said = captured(command, folder, environment, TRIAL_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return f"the trial process was still running after {TRIAL_TIMEOUT_S} s"
    if status == 0:
        return None
    if status < 0:
        return f"the trial process {ending(status)}"
    lines = said.strip().splitlines()
    logged = [_LOG_PREFIX.sub("", line) for line in lines if _LOG_PREFIX.match(line)]
    raised = [line for line in lines if re.match(r"\w*(Error|Exception): ", line)]
    return "\n".join([*logged[:2], *raised[:1]] or lines[-1:]) or f"status {status}"
