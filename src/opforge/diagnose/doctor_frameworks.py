"""Which frameworks are installed, read from their files. None of them is imported."""

import importlib.util
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace

from opforge import platforms
from opforge.platforms import Finding, system
from opforge.platforms.tools import release

FIRST_TORCH = (2, 9)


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
    if torch and release(torch) < FIRST_TORCH:
        first = ".".join(map(str, FIRST_TORCH))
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
