"""The number of CPUs that this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
# The files that hold the quota and the period, in cgroup v2 and in cgroup v1.
_QUOTA_FILE_NAMES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def count_usable_cpus(cgroup_directory: Path = _CGROUP_DIRECTORY) -> int:
    """Return the CPU count, limited by the affinity mask and by a container's CPU quota."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cpu_count or 1]
    for file_names in _QUOTA_FILE_NAMES:
        with suppress(OSError):
            contents = [(cgroup_directory / name).read_text() for name in file_names]
            quota, period = " ".join(contents).split()
            if quota.isdecimal():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
