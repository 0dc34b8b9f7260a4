"""Outlives the bus error that comes from reading a mapped file after it was truncated.

The mapping is replaced with zeros, so that the kernel which was reading can end. Its job then finds that the
file has changed, and drops what was computed. Python's own signal handlers run too late for this, as the
instruction that failed is tried again at once. Windows lets nobody truncate a mapped file.
"""

import ctypes
import mmap
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nbllm.custody.watches import Watch

#: The same on Linux, macOS and the BSDs. Python's mmap module does not name it.
_MAP_FIXED = 0x10
#: Each thread may fail once before the zeros are there. More failures than that have another cause.
_MOST_THREADS = 2048


@dataclass
class _Region:
    watch: Watch
    address: int
    size: int
    faults: int = 0


_regions = weakref.WeakKeyDictionary[mmap.mmap, _Region]()


def register(mapping: mmap.mmap, address: int, watch: Watch) -> None:
    _regions[mapping] = _Region(watch, address, len(mapping))


class _Handler:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.mmap.restype = ctypes.c_void_p
        self._libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_int)(self._on_bus_error)
        #: Room for any system's struct sigaction, which is only kept and handed back.
        self._previous = ctypes.create_string_buffer(512)
        self._jobs = 0
        self._lock = threading.Lock()

    def _on_bus_error(self, number: int) -> None:
        changed = [x for x in list(_regions.values()) if x.watch.has_changed and x.faults < _MOST_THREADS]
        for region in changed:
            region.faults += 1
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            self._libc.mmap(region.address, region.size, mmap.PROT_READ, flags, -1, 0)
        if not changed:  # a failing disk, for example
            self._libc.sigaction(number, self._previous, None)
            signal.raise_signal(number)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            if not self._jobs:
                self._libc.sigaction(signal.SIGBUS, None, self._previous)
                self._libc.signal(signal.SIGBUS, self._callback)
            self._jobs += 1
        try:
            yield
        finally:
            with self._lock:
                self._jobs -= 1
                if not self._jobs:
                    self._libc.sigaction(signal.SIGBUS, self._previous, None)


_handler = None if sys.platform == "win32" else _Handler()


@contextmanager
def outliving_truncation() -> Iterator[None]:
    if _handler is None:
        yield
    else:
        with _handler.installed():
            yield
