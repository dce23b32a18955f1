"""Asks this process's dynamic loader what it has loaded."""

import ctypes
import os
import re
from pathlib import Path

SYSTEM_LIBRARY = re.compile(
    r"lib(c\.so\.6|m\.so\.6|mvec\.so\.1|dl\.so\.2|rt\.so\.1|pthread\.so\.0|util\.so\.1"
    r"|stdc\+\+\.so\.6|gcc_s\.so\.1)|ld-linux[\w-]*\.so\.\d"
)
"""The C and C++ runtimes, which every system has."""

_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def loaded_file(name: str | Path) -> Path | None:
    """The file that the loader gives for a soname or a path, if it is loaded already."""
    try:
        handle = ctypes.c_void_p(ctypes.CDLL(str(name), os.RTLD_LAZY | os.RTLD_NOLOAD)._handle)
    except OSError:
        return None
    link_map = ctypes.POINTER(_LinkMap)()
    ctypes.CDLL(None).dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    return Path(os.fsdecode(link_map.contents.name))


def file_at(address: int) -> Path | None:
    """The loaded file that holds an address."""
    info = (ctypes.c_char_p * 4)()  # Dl_info, whose first field is the file's name.
    found = ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), info)
    return Path(os.fsdecode(info[0])) if found and info[0] else None
