"""The limits that Docker, Kubernetes and SLURM set through Linux's control groups.

A limit may be set on the process's own group or on any above it, in either version's files.
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# The limit, the usage, and the prefix of the statistics that include child groups. Above
# memory.high the kernel throttles a process almost to a halt, so it counts as a limit too.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def get_free_bytes() -> int | float:
    """The page cache counts as free, since the kernel reclaims it before it enforces a limit."""
    min_free = math.inf
    for group in _iterate_groups("memory"):
        words = _read_words(group / "memory.stat")
        statistics = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            cached = sum(statistics.get(f"{prefix}{lru}_file", 0) for lru in ("active", "inactive"))
            match _read_words(group / limit_file) + _read_words(group / usage_file):
                case [limit, usage] if limit.isdigit():
                    min_free = min(min_free, int(limit) - int(usage) + cached)
    return min_free


def get_cpu_quota() -> float:
    """In cores, which need not be a whole number."""
    min_quota = math.inf
    for group in _iterate_groups("cpu"):
        match _read_words(group / "cpu.max") or [
            *_read_words(group / "cpu.cfs_quota_us"),
            *_read_words(group / "cpu.cfs_period_us"),
        ]:
            case [quota, period] if quota.isdigit():
                min_quota = min(min_quota, int(quota) / int(period))
    return min_quota


def _iterate_groups(controller: str) -> Iterator[Path]:
    """In a container the process's own group is often the root, whatever its path says."""
    for line in _read_words(MEMBERSHIP):
        names, _, path = line.partition(":")[2].partition(":")
        if not names or controller in names.split(","):
            group = Path(path.lstrip("/"))
            # A version 1 mount point may list its controllers in another order than the kernel.
            for mount in map(",".join, itertools.permutations(names.split(","))):
                yield from (ROOT / mount / part for part in (group, *group.parents))


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
