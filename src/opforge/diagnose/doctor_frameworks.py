"""Which frameworks are installed, read from their files. None of them is imported."""

import importlib.util
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace

from opforge import platforms
from opforge.frameworks.versions import OLDEST
from opforge.platforms import Finding, Platform, Survey, system
from opforge.platforms.cuda import Cuda
from opforge.platforms.rocm import Rocm
from opforge.platforms.tools import release


def torch_build() -> SimpleNamespace | None:
    """A stand-in for the torch module that has only `__version__` and `version`."""
    spec = importlib.util.find_spec("torch")
    for folder in (spec.submodule_search_locations if spec else None) or ():
        text = system.read(Path(folder, "version.py"))
        values = dict(re.findall(r"""^(\w+)(?: *:.*?)? *= *['"](.*?)['"]""", text, re.MULTILINE))
        if "__version__" in values:
            version = SimpleNamespace(**{"cuda": None, "hip": None, **values})
            return SimpleNamespace(__version__=values["__version__"], version=version)
    return None


def installed_versions(torch: SimpleNamespace | None) -> dict[str, str]:
    from importlib import metadata

    ports = (platform.torch_package for platform in platforms.known().values())
    versions = {"torch": torch.__version__} if torch else {}
    for name in ("torch", *filter(None, ports), "triton", "transformers", "mindspore", "numpy"):
        if name not in versions and (found := next(iter(metadata.distributions(name=name)), None)):
            # Parsing the whole file, with its long description, would take most of doctor's time.
            text = found.read_text("METADATA") or found.read_text("PKG-INFO") or ""
            if match := re.search(r"^Version: *(\S+)", text, re.MULTILINE):
                versions[name] = match[1]
    return versions


def conflicts(versions: Mapping[str, str]) -> Iterator[Finding]:
    torch, numpy = versions.get("torch"), versions.get("numpy")
    if torch and release(torch) < release(first := OLDEST["PyTorch"]):
        summary = f"PyTorch is {torch}, and opforge needs {first} or newer to call kernels"
        # A vendor's build may bear no mark, and pip would replace it with one for other hardware.
        fix = "upgrade it from where it came: a vendor's build, and its port, from the vendor"
        yield Finding("error", "torch-too-old", summary, fix)
    if "mindspore" in versions and release(numpy) >= (2,):
        yield Finding(
            "error",
            "mindspore-numpy-2",
            f"MindSpore {versions['mindspore']} was compiled against NumPy 1, and its first tensor"
            f" operation fails with NumPy {numpy}",
            "pip install 'numpy<2'",
        )
    for platform in platforms.known().values():
        port = versions.get(name := platform.torch_package or "")
        if torch and port and release(port)[:2] != release(torch)[:2]:
            summary = f"{name} {port} was made for another release than PyTorch {torch}"
            fix = f"install the {name} that the vendor made for this PyTorch"
            yield Finding("warning", "torch-port-mismatch", summary, fix)


def findings(platform: Platform, survey: Survey, versions: Mapping[str, str]) -> Iterator[Finding]:
    """Where the installed PyTorch does not suit one platform."""
    if survey.devices:
        port = platform.torch_package
        if port and port not in versions and "mindspore" not in versions:
            summary = f"PyTorch cannot use these devices without {port}"
            yield Finding("warning", "torch-lacks-device", summary, f"install {port}")
        elif survey.torch is None:
            summary = f"PyTorch {versions['torch']} was not built for these devices"
            fix = f"install a PyTorch for {platform.name}"
            yield Finding("warning", "torch-lacks-device", summary, fix)
    if survey.torch and isinstance(platform, Cuda):
        yield from _against_cuda(platform, survey, survey.torch.version.cuda)
    if survey.torch and isinstance(platform, Rocm):
        yield from _against_rocm(survey, survey.torch.version.hip)


def _against_cuda(cuda: Cuda, survey: Survey, theirs: str | None) -> Iterator[Finding]:
    ours = survey.version if survey.toolchain else None
    if ours and theirs and release(ours)[:2] != release(theirs)[:2]:
        summary = f"nvcc is {ours}, and PyTorch was built with CUDA {theirs}"
        if release(ours)[:1] == release(theirs)[:1]:
            fix = "nothing: releases with one major version work together"
            yield Finding("note", "cuda-version-mismatch", summary, fix)
        else:
            yield Finding(
                "warning",
                "cuda-version-mismatch",
                f"{summary}; kernels that link CUDA's libraries, and PyTorch's extensions, need"
                " the same major version",
                f"point CUDA_HOME at CUDA {theirs}",
            )
    for finding in cuda.against_driver("PyTorch's CUDA", theirs, survey.devices):
        yield finding._replace(severity="warning")


def _against_rocm(survey: Survey, theirs: str | None) -> Iterator[Finding]:
    # ROCm's own number left HIP's behind at 10, and the runtime's soname follows HIP's.
    ours = survey.home and system.search(survey.home / "share/hip/version", r"MAJOR=(\d+)")
    if theirs and ours and release(theirs)[:1] != release(ours):
        yield Finding(
            "error",
            "rocm-version-mismatch",
            f"ROCm {survey.version} has HIP {ours}, and PyTorch was built with HIP {theirs};"
            " kernels would load a second runtime, which does not know PyTorch's streams",
            f"point ROCM_HOME at a ROCm with HIP {release(theirs)[0]}",
        )
