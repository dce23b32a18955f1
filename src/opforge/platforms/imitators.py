"""Stacks that answer to CUDA's or ROCm's names: their variables, compilers and devices."""

from pathlib import Path

from opforge.platforms import system

_SDK_MARKS = {
    "MetaX's SDK": ("mxgpu_llvm", "htgpu_llvm"),
    "Moore Threads' SDK": ("include/musa_runtime.h",),
    "Hygon's DTK": (".info/rocm_version", ".dtk_version"),
    "Iluvatar's SDK": ("release-corex.txt",),
    "KunlunXin's SDK": ("so/libxpurt.so", "xre/so/libxpurt.so"),
}
_NODES = ("mkfd", "itrctl", "alixpu", "gcuctl", "mxcd", "xpuctrl")


def owner_of(home: Path) -> str | None:
    """The SDK that a folder is, or is inside, as /opt/dtk/cuda/cuda is."""
    if system.holds(home, "bin/mcc") and not system.holds(home, "bin/nvcc", "bin/hipcc"):
        return "Moore Threads' SDK"
    for folder in (home, *home.resolve().parents[:2]):
        for owner, marks in _SDK_MARKS.items():
            if system.holds(folder, *marks):
                return owner
    return None


def has_device(own_node: str | None = None) -> bool:
    """Whether an imitator's hardware is here, and not the one that has this node under /dev."""
    dev = system.path("/dev")
    return not (own_node and system.holds(dev, own_node)) and system.holds(dev, *_NODES)
