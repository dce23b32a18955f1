"""Huawei's Ascend NPUs, through CANN."""

import dataclasses
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opforge.platforms import system
from opforge.platforms.base import COMPILE_FLAGS, TRACE, Device, Environment, Finding, Toolchain
from opforge.platforms.compat import Survey
from opforge.platforms.sdk import SdkPlatform
from opforge.platforms.tools import release

_CHIPS = {
    r"910b\d.*|910_93\d*|910c": "dav-2201",
    r"310p\d*": "dav-2002",
    r"310b\d*": "dav-3002",
    r"910(pro|premium)?[ab]": "dav-1001",
    r"950.*|910_95\w*": "dav-3510",
}
_INCLUDE = (
    "include",
    *(f"compiler/tikcpp/tikcfw{folder}" for folder in ("", "/impl", "/interface")),
)
_OPERATOR_LIBRARIES = tuple(f"opapi_{part}" for part in ("math", "nn", "cv", "transformer"))
"""They succeed libopapi, and must not be linked beside it."""
_OPTIONAL_LIBRARIES = ("nnopbase", "tiling_api", "platform", "register", "runtime")
"""Linked where the SDK has them, and kept only by the kernels that call them."""
_FIRST_FOR_ASCEND_C = (8, 5)
"""Older compilers take neither a .asc file nor --npu-arch."""
_VERSION_FILES = ("version.info", "runtime/version.info", "share/info/runtime/version.info")
_DRIVER = "/usr/local/Ascend/driver"
_TBE = "opp/built-in/op_impl/ai_core/tbe"


class Ascend(SdkPlatform):
    name = "ascend"
    sources = ("ascend.asc", "ascend.cc")
    dlpack_device = 12
    sdk = "CANN toolkit"
    home_variables = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")
    usual_homes = tuple(
        f"{root}/Ascend/{folder}"
        for root in ("/usr/local", "~")
        for folder in ("cann", "ascend-toolkit/latest", "latest")
    )
    compilers = ("compiler/ccec_compiler/bin/bisheng", "bin/bisheng")
    program_folders = ("bin", "compiler/ccec_compiler/bin", "tools/ccec_compiler/bin")
    library_folders = ("lib64",)
    libraries = ("ascendcl", "stdc++")
    usual_archs = ("dav-2201",)
    needs_known_arch = True
    nodes = r"davinci\d+"
    device_tool = ("npu-smi", "info")
    device_tool_folders = ("/usr/local/sbin", f"{_DRIVER}/tools")

    def is_sdk(self, folder: Path) -> bool:
        return super().is_sdk(folder) and system.holds(folder, "lib64/libascendcl.so")

    def version(self, home: Path | None) -> str | None:
        if home is None:
            return None
        # Before 8.5 a component's own number, such as 7.6.0.1.220, is not the release's.
        named = system.search(home / "version.cfg", r"^toolkit_running_version=\[.*:(.+)\]")
        found = (system.search(home / name, r"^Version=(.+)") for name in _VERSION_FILES)
        return named or next(filter(None, found), None)

    def toolchain_for(self, toolchain: Toolchain, source: Path) -> Toolchain:
        """A wrapper of aclnn holds no device code."""
        if source.suffix == ".asc":
            return toolchain
        return dataclasses.replace(toolchain, compiler=toolchain.host_compiler)

    def compile_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        assert toolchain.home is not None
        on_host = toolchain.compiler == toolchain.host_compiler
        return [
            *toolchain.compiler,
            *(() if on_host else ("-xasc", f"--npu-arch={self.only_arch(archs)}")),
            *COMPILE_FLAGS,
            *(f"-I{folder}" for folder in system.folders(toolchain.home, *_INCLUDE)),
        ]

    def link_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        if toolchain.compiler == toolchain.host_compiler:
            return super().link_command(toolchain, archs)
        # The compiler's own driver must link, since it adds the code that launches kernels.
        arch = f"--npu-arch={self.only_arch(archs)}"
        return [*toolchain.compiler, "-shared", "-fPIC", arch, "-Wl,--as-needed", TRACE]

    def runtime_libraries(self, toolchain: Toolchain) -> list[str]:
        assert toolchain.home is not None
        folder = toolchain.home / "lib64"

        def present(*names: str) -> list[str]:
            return [f"-l{n}" for n in names if system.holds(folder, f"lib{n}.so", f"lib{n}.a")]

        operators = present(*_OPERATOR_LIBRARIES) or present("opapi")
        return [*operators, *present(*_OPTIONAL_LIBRARIES), *super().runtime_libraries(toolchain)]

    def default_archs(self, toolchain: Toolchain) -> tuple[str, ...]:
        return super().default_archs(toolchain)[:1]

    def parse_arch(self, text: str) -> str | None:
        """Takes a chip's name too, such as Ascend910B4."""
        name = text.strip().lower()
        if match := re.fullmatch(r"dav[-_](\d{4})", name):
            return f"dav-{match[1]}"
        if name == "ascend910b":  # CANN's name for the family; npu-smi means an older chip by it.
            return "dav-2201"
        return arch_of_chip(name) if name.startswith("ascend") else None

    def read_devices(self, report: str) -> list[Device]:
        row = r"^\| *\d+ +(?:\| *)?(Ascend\d{3}[\w-]*|\d{3}[A-Z_][\w-]*) *\| *[A-Za-z]"
        driver = system.search(system.path(f"{_DRIVER}/version.info"), r"^Version=(.+)")
        return [
            Device(f"Ascend{chip.removeprefix('Ascend')}", arch_of_chip(chip), driver)
            for chip in re.findall(row, report, re.MULTILINE)
        ]

    def environment(self, environ: Mapping[str, str]) -> Environment:
        variables, paths = super().environment(environ)
        if not variables:
            return Environment()
        home, driver = Path(variables["ASCEND_HOME_PATH"]), system.path(_DRIVER)
        tiling = f"{_TBE}/op_tiling/lib/linux/{os.uname().machine}"
        libraries = ("lib64", "lib64/plugin/opskernel", "lib64/plugin/nnengine", tiling)
        return Environment(
            {**variables, "ASCEND_AICPU_PATH": str(home), "ASCEND_OPP_PATH": str(home / "opp")},
            {
                **paths,
                "LD_LIBRARY_PATH": [
                    *(home / name for name in libraries),
                    *(driver / name for name in ("lib64", "lib64/common", "lib64/driver")),
                ],
                "PYTHONPATH": [home / "python/site-packages", home / _TBE],
            },
        )

    def findings(self, survey: Survey) -> Iterator[Finding]:
        yield from super().findings(survey)
        if survey.home is None:
            return
        if survey.version and release(survey.version) < _FIRST_FOR_ASCEND_C:
            yield Finding(
                "warning",
                "cann-too-old",
                f"CANN {survey.version} cannot compile an ascend.asc; an ascend.cc is unaffected",
                "install CANN 8.5 or newer, with the framework's port that Huawei pairs with it",
            )
        lacks = [] if os.environ.get("ASCEND_OPP_PATH") else ["ASCEND_OPP_PATH is not set"]
        searched = map(os.path.realpath, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        if os.path.realpath(survey.home / "lib64") not in searched:
            lacks.append(f"LD_LIBRARY_PATH lacks {survey.home / 'lib64'}")
        if lacks:
            scripts = (folder / "set_env.sh" for folder in (survey.home, survey.home.parent))
            script = next(filter(os.path.isfile, scripts), None)
            source = f" --source {shlex.quote(str(script))}" if script else ""
            yield Finding(
                "error",
                "cann-env-not-set",
                f"CANN's environment (its set_env.sh) is not loaded: {', and '.join(lacks)}",
                f'eval "$(opforge env --platform ascend{source})"',
            )


def arch_of_chip(chip: str) -> str | None:
    """For a name that npu-smi or the runtime gives."""
    name = chip.lower().removeprefix("ascend")
    return next((arch for pattern, arch in _CHIPS.items() if re.fullmatch(pattern, name)), None)
