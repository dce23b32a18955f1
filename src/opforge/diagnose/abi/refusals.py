"""Why glibc's loader refuses a library although all that it needs is there."""

import os
import platform
import re
from collections.abc import Iterator, Sequence

from opforge.binaries.elf import Elf
from opforge.binaries.mounts import noexec_mount
from opforge.diagnose.abi.model import Problem
from opforge.platforms.tools import release

_SANITIZER = re.compile(r"lib(?:clang_rt\.)?(asan|hwasan|tsan|lsan)\b")
_STATIC_TLS_ALIGNMENT = 64
_FIRST_GLIBC_WITHOUT_EXECUTABLE_STACKS = (2, 41)


def mapping_refusals(files: Sequence[Elf]) -> Iterator[Problem]:
    """For any file, whether it is loaded when the program starts or later."""
    for elf in files:
        name = elf.path.name
        if mount := noexec_mount(elf.path):
            fix = "move it to another file system; for opforge's cache, set OPFORGE_CACHE_DIR"
            yield Problem("noexec-mount", f"{name} is on {mount}, which is mounted noexec", fix)
        if not elf.is_for_linux:
            detail = f"{name} is marked for another operating system"
            yield Problem("not-loadable", detail, "take the build for Linux")
        if not elf.fits_pages(page_bytes := os.sysconf("SC_PAGE_SIZE")):
            detail = f"{name} is laid out for pages smaller than this system's {page_bytes} bytes"
            fix = f"link it with -Wl,-z,max-page-size={page_bytes}"
            yield Problem("not-loadable", detail, fix)


def dlopen_refusals(files: Sequence[Elf], program: Elf, notes: list[str]) -> Iterator[Problem]:
    """For the files that a running program would have to add."""
    sanitizers = [elf for elf in files if _SANITIZER.match(elf.path.name)]
    for elf in sanitizers:
        unchecked = "verify_asan_link_order=0" in os.environ.get("ASAN_OPTIONS", "")
        if not (unchecked and "asan" in elf.path.name):
            detail = f"{elf.path.name}, a sanitizer's runtime, must be loaded when Python starts"
            fix = f"run with LD_PRELOAD={elf.path}, or rebuild without -fsanitize"
            yield Problem("needs-preload", detail, fix)
    for elf in files:
        name = elf.path.name
        if elf.forbids_dlopen:
            fix = f"link it without that flag, or run with LD_PRELOAD={elf.path}"
            yield Problem("needs-preload", f"{name} was linked with -z nodlopen", fix)
        if elf.is_executable:
            yield Problem("not-loadable", f"{name} is a program", "link it with -shared")
        if elf.needs_executable_stack and not _may_make_stack_executable(program):
            detail = f"{name} asks for an executable stack, which glibc refuses from 2.41"
            fix = "link it with -Wl,-z,noexecstack, or run patchelf --clear-execstack on it"
            yield Problem("executable-stack", detail, fix)
    yield from _static_tls([elf for elf in files if elf not in sanitizers], notes)


def _static_tls(files: Sequence[Elf], notes: list[str]) -> Iterator[Problem]:
    """Initial-exec variables live in a reserve whose size is fixed when the program starts."""
    blocks = {elf: elf.static_tls for elf in files if elf.static_tls.size}
    if not blocks:
        return
    # As glibc's _dl_tls_static_surplus_init computes it: 1,664 bytes by default.
    reserve = 288 * _tunable("nns", 4) + _tunable("optional_static_tls", 512)
    total = sum(block.size for block in blocks.values())
    worst = max(
        blocks, key=lambda elf: (blocks[elf].alignment > _STATIC_TLS_ALIGNMENT, blocks[elf])
    )
    fix = f"build it without the initial-exec TLS model, or run with LD_PRELOAD={worst.path}"
    uses = f"{worst.path.name} brings the static thread-local storage to {total} bytes"
    if (alignment := blocks[worst].alignment) > _STATIC_TLS_ALIGNMENT:
        detail = f"{worst.path.name} aligns its static thread-local storage to {alignment} bytes"
        yield Problem("static-tls", detail, fix)
    elif total > reserve + _STATIC_TLS_ALIGNMENT:  # Rounding leaves the loader a little more.
        yield Problem("static-tls", f"{uses}, and the loader reserves {reserve}", fix)
    elif total > reserve // 2:
        notes.append(f"{uses} of about {reserve}, so it may not load after other libraries")


def _may_make_stack_executable(program: Elf) -> bool:
    if release(platform.libc_ver()[1]) < _FIRST_GLIBC_WITHOUT_EXECUTABLE_STACKS:
        return True
    return program.needs_executable_stack or _tunable("execstack", 1) == 2


def _tunable(name: str, default: int) -> int:
    pattern = rf"glibc\.rtld\.{name}=(0x[\da-fA-F]+|[1-9]\d*|0)"
    settings = re.findall(pattern, os.environ.get("GLIBC_TUNABLES", ""))
    return int(settings[-1], 0) if settings else default
