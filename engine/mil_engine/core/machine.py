"""The hardware, as far as this process may use it."""

import math
import os
import platform
from functools import cache
from pathlib import Path
from typing import Literal

AskedDevice = int | Literal["cpu"] | None
"""A GPU's number rules out the CPU, and "cpu" every GPU. None takes the first GPU if it works, else the CPU."""


@cache
def cores() -> int:
    """Cores really granted: `MIL_THREADS`, else the smaller of CPU affinity and a container's quota."""
    if (asked := os.environ.get("MIL_THREADS", "")).isdigit():
        return max(1, int(asked))
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if (limit := Path("/sys/fs/cgroup/cpu.max")).exists():
        quota, period = limit.read_text().split()
        if quota != "max":
            count = min(count, math.ceil(int(quota) / int(period)))
    return count


@cache
def cpu_name() -> str:
    if (info := Path("/proc/cpuinfo")).exists():
        for line in info.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
