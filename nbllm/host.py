"""What this machine offers: cores, memory and a place for caches."""

import math
import os
import sys
from pathlib import Path

import platformdirs
import psutil


def cache_folder() -> Path:
    return Path(os.environ.get("NBLLM_CACHE_DIR") or platformdirs.user_cache_dir("nbllm")).expanduser()


def default_threads() -> int:
    """The physical cores that this process may use: a second thread on a core only shares its FMA units."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        pass  # not in a container, or its quota is "max"
    return min(limits)


def available_memory() -> int:
    return int(psutil.virtual_memory().available)


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":
        # getrusage would count what the parent process held when it started this one.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
