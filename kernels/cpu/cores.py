"""How many threads can really run at once. Importing this imports neither MLX nor Numba."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores in the affinity mask, or fewer if a container's quota could not keep them all busy."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        try:
            cores.add((root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text())
        except OSError:
            cores.add(str(cpu))
    return max(1, math.floor(min([len(cores), *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """In cores, for this process's control group and each one above it, under either version of cgroups."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / own for own in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # no quota is written as "max", or as -1
                quota_us, period_us = map(int, " ".join((folder / file).read_text() for file in files).split())
                if quota_us > 0:
                    yield quota_us / period_us
