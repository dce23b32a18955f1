"""Small releases and binaries for the tests of `opforge abi`."""

import re
import sys
import zipfile

import pytest

from opforge.diagnose.abi.diff import diff
from opforge.diagnose.abi.release import open_releases
from support import run, write


def releases(root, old, new):
    """Two folders of headers. A string is the text of api.h."""
    return [
        write(root / side, {"api.h": files} if isinstance(files, str) else files)
        for side, files in (("old", old), ("new", new))
    ]


def difference(old, new):
    with open_releases(old, new) as opened:
        return diff(*opened)


def wheel(path, files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


def error_lines(source, *flags):
    """The lines of a source at which g++ reports an error, or a macro that led to one."""
    done = run(
        "g++", "-std=c++17", "-fsyntax-only", "-w", *flags, source, check=False, env={"LC_ALL": "C"}
    )
    pattern = rf"^{re.escape(str(source))}:(\d+):\d+: (?:error|fatal error|note: in expansion)"
    lines = {int(line) for line in re.findall(pattern, done.stderr, re.MULTILINE)}
    assert bool(lines) == bool(done.returncode), done.stderr
    return lines


def shared_library(path, code, *flags, language="c"):
    path.parent.mkdir(parents=True, exist_ok=True)
    compiler = "gcc" if language == "c" else "g++"
    run(
        compiler,
        "-shared",
        "-fPIC",
        "-w",
        "-x",
        language,
        "-",
        "-x",
        "none",
        "-o",
        path,
        *flags,
        input=code,
    )
    return path


def on_noexec_mount(folder, script, *arguments, env=None):
    """Runs a shell script in a noexec tmpfs that only it sees. $PYTHON is this interpreter."""
    folder.mkdir()
    mounted = ["unshare", "-rm", "sh", "-c"]
    mount = 'mount -t tmpfs -o noexec none "$0" && cd "$0" || exit'
    if run(*mounted, mount, folder, check=False).returncode:
        pytest.skip("this machine does not allow a private mount namespace")
    variables = {"PYTHON": sys.executable, **(env or {})}
    return run(*mounted, f"{mount}\n{script}", folder, *arguments, env=variables, check=False)
