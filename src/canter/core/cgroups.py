"""The limits that a container or a scheduler has put on this process, on Linux."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def core_quotas() -> list[float]:
    """Each quota of CPU time that applies, in cores."""
    quotas = []
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No such version of cgroups, or "max".
                time, period = (int(word) for name in names for word in (group / name).read_text().split())
                quotas += [time / period] * (time > 0)
    return quotas


def memory_quotas() -> list[int]:
    """Each limit of memory that applies, in bytes."""
    quotas = []
    for group in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                quotas.append(int((group / name).read_text()))
    return quotas


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups and of all above them. Version 1 has a tree for each controller."""
    places = {PurePosixPath()}
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                places |= {own, *own.parents}
    return (tree / place for tree in (_ROOT, _ROOT / controller) for place in places)
