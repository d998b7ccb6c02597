"""How many CPUs this process may use."""

import math
from collections.abc import Iterator
from pathlib import Path

from nonlin import _core


def usable_cpus(root: Path = Path("/")) -> int:
    """The affinity mask's CPUs, or fewer under a cgroup's quota."""
    return min([_core.openmp_cpus(), *(math.ceil(quota) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """In CPUs, for the process's cgroup and each one above it."""
    for membership in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / mount / ancestor
            words = " ".join(_read(folder / file) for file in files).split()
            # No quota reads as "max" or as -1.
            if len(words) == 2 and words[0].isdigit():
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
