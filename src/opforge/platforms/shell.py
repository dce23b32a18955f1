"""What a vendor's script or a conda environment does to the variables, found by running it."""

import codecs
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from opforge.errors import Error
from opforge.platforms import system
from opforge.platforms.tools import ToolFailure, run

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
TIMEOUT_S = 60.0

_SHELLS_OWN = re.compile(r"_|PWD|OLDPWD|SHLVL|PS\d|BASHOPTS|SHELLOPTS")
_CONDA_ROOTS = (
    *("~/miniconda3", "~/miniconda", "~/miniforge3", "~/anaconda3"),
    *("/opt/conda", "/opt/miniconda3"),
)
# Users' text arrives as arguments, which are then cleared since vendors' scripts read theirs.
_FRAME = """
_opforge_tool=$1 _opforge_name=$2
set --
{{ {action}; }} >&2 || exit
printf '\\0' && command -p env -0
"""


def sourced(script: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables after bash has sourced the script."""
    script = Path(os.path.expanduser(script)).absolute()
    refusal = f"cannot source {script}"
    try:
        with script.open("rb") as file:
            start = file.read(1 << 16)
    except OSError as error:
        raise Error(refusal, found=error.strerror or "", fix="check the path") from None
    if b"\r\n" in start or b"\0" in start or start.startswith(codecs.BOM_UTF8):
        raise Error(
            refusal,
            needs="plain UTF-8 with Unix line ends, since bash misreads anything else",
            fix="convert it with dos2unix",
        )
    return _after('source "$_opforge_tool"', script, "", environ, refusal)


def activated(name: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables after a conda environment, given by name or folder, has been activated."""
    name = os.path.abspath(os.path.expanduser(name)) if "/" in name else name.strip()
    refusal = f"cannot activate the conda environment {name!r}"
    if not name or name.startswith("-"):
        raise Error(refusal, needs="its name or its folder")
    if name in (environ.get("CONDA_DEFAULT_ENV"), environ.get("CONDA_PREFIX")):
        return dict(environ)
    tool = _conda(environ)
    if tool is None:
        raise Error(
            refusal,
            found="no conda, mamba or micromamba",
            fix="put one on PATH, or name conda in CONDA_EXE",
        )
    if tool.suffix == ".sh":
        action = 'source "$_opforge_tool" && conda activate "$_opforge_name"'
    else:
        verb = "shell activate --shell bash" if "mamba" in tool.name else "shell.posix activate"
        ask = f'_opforge_code=$("$_opforge_tool" {verb} "$_opforge_name")'
        action = f'{ask} && eval "$_opforge_code"'
    return _after(action, tool, name, environ, refusal)


def _conda(environ: Mapping[str, str]) -> Path | None:
    """The script that defines the conda function, else a program that can activate."""
    search = environ.get("PATH", "")
    programs = [environ.get("CONDA_EXE"), shutil.which("conda", path=search)]
    programs += [environ.get("MAMBA_EXE")]
    hook = "etc/profile.d/conda.sh"
    candidates = [
        path
        for program in filter(None, programs)
        for path in (Path(program).resolve().parent.parent / hook, Path(program))
    ]
    candidates += [system.path(root) / hook for root in _CONDA_ROOTS]
    others = (shutil.which(name, path=search) for name in ("micromamba", "mamba"))
    return next(filter(os.path.isfile, [*candidates, *map(Path, filter(None, others))]), None)


def _after(
    action: str, tool: Path, name: str, environ: Mapping[str, str], refusal: str
) -> dict[str, str]:
    bash = shutil.which("bash") or "/bin/bash"
    command = [bash, "--norc", "-c", _FRAME.format(action=action), "bash", str(tool), name]
    try:
        listing = run(command, TIMEOUT_S, environ)
    except ToolFailure as failure:
        raise Error(refusal, found=str(failure), fix="try it in bash, and correct that") from None
    entries = listing.split("\0")[1:-1]  # Start-up files and exit traps may print around them.
    if not entries:
        raise Error(refusal, found="it ends the shell", fix="use return in place of exit")

    def settable(key: str) -> bool:
        return bool(re.fullmatch(NAME, key)) and not _SHELLS_OWN.fullmatch(key)

    pairs = (entry.partition("=") for entry in entries)
    made = {key: value for key, _, value in pairs if settable(key) and "_opforge_" not in key}
    return {key: value for key, value in environ.items() if not settable(key)} | made
