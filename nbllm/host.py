"""What this machine offers: cores, memory and a place for caches."""

import ctypes
import math
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil


def cache_folder() -> Path:
    return Path(os.environ.get("NBLLM_CACHE_DIR") or platformdirs.user_cache_dir("nbllm")).expanduser()


def private_cache(kind: str) -> Path:
    """A folder that only this user can read, as it holds their text or pickles. It must be writable."""
    folder = cache_folder() / kind
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # it may have been there already, and some file systems have no permissions
        folder.chmod(0o700)
    # Not tempfile, which on Windows answers a refusal by trying billions of other names.
    trial = folder / f".{secrets.token_hex(8)}"
    trial.touch()
    trial.unlink(missing_ok=True)
    return folder


def default_threads() -> int:
    """The physical cores that this process may use: a second thread on a core only shares its FMA units."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # not in a container, or its quota is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text("utf-8").split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def _container_room(root: Path, memberships: str) -> Iterator[int]:
    """The bytes left under each cgroup limit that applies. File pages that can be dropped count as room."""
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            top = root / "memory"
            limit = "limit_in_bytes"
            usage = "usage_in_bytes"
            total = "total_"
        elif not controllers:
            top = root
            limit = "max"
            usage = "current"
            total = ""
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (top / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such group in this namespace, or its limit is "max"
                most, used = (int((folder / f"memory.{name}").read_text("utf-8")) for name in (limit, usage))
                stat = dict(map(str.split, (folder / "memory.stat").read_text("utf-8").splitlines()))
                yield most - used + sum(int(stat.get(f"{total}{x}_file", 0)) for x in ("active", "inactive"))


def available_memory() -> int:
    limits = [int(psutil.virtual_memory().available)]
    with suppress(OSError):
        limits += _container_room(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup").read_text("utf-8"))
    return max(0, min(limits))


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def release_freed_memory() -> None:
    """glibc keeps freed blocks for reuse, though a run's large arenas cannot reuse them."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":
        # getrusage would count what the parent process held when it started this one.
        with suppress(OSError, IndexError):  # a sandbox may not say
            return int(Path("/proc/self/status").read_text("utf-8").split("VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
