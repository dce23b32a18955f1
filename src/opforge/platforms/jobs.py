"""How many compilers to run at once."""

import os
from pathlib import Path

from opforge.errors import Error
from opforge.platforms import system

_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def job_count(bytes_per_job: int, free_bytes: int | None) -> int:
    """MAX_JOBS, else the cores that we may use; fewer if memory would not hold them."""
    setting = os.environ.get("MAX_JOBS", "").strip()
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise Error("MAX_JOBS must be a whole number above zero", found=repr(setting))
    jobs = int(setting) if setting else len(os.sched_getaffinity(0))
    return jobs if free_bytes is None else max(1, min(jobs, free_bytes // bytes_per_job))


def free_memory_bytes(root: Path = Path("/")) -> int | None:
    """The least that the machine and the container's limit leave, or None if neither says."""
    free = []
    if available_kib := system.search(root / "proc/meminfo", r"^MemAvailable: *(\d+)"):
        free.append(int(available_kib) * 1024)
    cgroup = root / "sys/fs/cgroup"
    for limit_file, usage_file, usage_label in _CGROUP_FILES:
        if limit := int(system.search(cgroup / limit_file, r"^(\d+)") or 0):
            used = system.search(cgroup / usage_file, rf"^{usage_label} *(\d+)")
            free.append(limit - int(used or 0))
    return min(free, default=None)
