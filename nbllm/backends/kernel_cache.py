"""Keeps compiled kernels on disk, so that a machine compiles each of them once.

Numba's own cache misses edits to a callee in another file, fails where no folder is writable and has no
lock. So it is pointed at a private folder that is named after all the kernel sources, under a lock.
"""

import functools
import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numba
from filelock import FileLock
from numba.core import event

from nbllm import host

log = logging.getLogger(__name__)
Compiled = TypeVar("Compiled")


@functools.cache
def sources_digest() -> str:
    package = Path(__file__).parent.parent
    digest = hashlib.sha256(numba.__version__.encode())
    for source in sorted([*package.glob("backends/**/*.py"), *package.glob("dtypes/*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def kernel_folder(target: str) -> Path | None:
    """Where a target's kernels are kept, or None if that place cannot be written."""
    try:
        return host.private_cache("kernels") / f"{target}-{sources_digest()}"
    except OSError as error:
        log.warning(
            "Kernels cannot be cached in %s (%s), so every run compiles them. "
            "Set NBLLM_CACHE_DIR to a writable folder.",
            host.cache_folder(),
            error.strerror,
        )
        return None


def is_cached(target: str) -> bool:
    folder = kernel_folder(target)
    return folder is not None and folder.exists()


@functools.cache
def announce_compiling() -> None:
    log.info("Compiling kernels for this machine. This happens once and takes up to a minute.")


class _CompileNotice(event.Listener):
    def on_start(self, _: Any) -> None:
        announce_compiling()

    def on_end(self, _: Any) -> None:
        pass


@contextmanager
def _numba_cache_in(folder: Path) -> Iterator[None]:
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        yield
    finally:
        numba.config.CACHE_DIR = previous


def compile_cached(compile_kernel: Callable[[bool], Compiled], target: str) -> Compiled:
    """Calls `compile_kernel(cache)`, which must hand that flag to Numba and compile at once."""
    folder = kernel_folder(target)
    with event.install_listener("numba:compile", _CompileNotice()):
        if folder is None:
            return compile_kernel(False)
        with FileLock(f"{folder}.lock"), _numba_cache_in(folder):
            try:
                return compile_kernel(True)
            except numba.core.errors.NumbaError:
                raise
            except Exception as error:  # a damaged pickle can raise nearly anything
                log.warning("The kernel cache in %s is damaged (%s); rebuilding it.", folder, error)
                shutil.rmtree(folder, ignore_errors=True)
                return compile_kernel(True)


def cached_bytes(make: Callable[[], bytes], target: str, name: str) -> bytes:
    """The result of `make`, from the cache if it is there and its checksum holds."""
    folder = kernel_folder(target)
    if folder is None:
        return make()
    with FileLock(f"{folder}-{name}.lock"):
        with suppress(OSError):
            stored = (folder / name).read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return stored[32:]
        made = make()
        with suppress(OSError):  # a full disk only costs the next run its time
            folder.mkdir(exist_ok=True)
            (folder / name).write_bytes(hashlib.sha256(made).digest() + made)
        return made
