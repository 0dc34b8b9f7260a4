"""Keeps compiled kernels on disk, so that a machine compiles each of them once.

Numba's own cache misses edits to a callee in another file, fails where no folder is writable and has no
lock. So it is pointed at a private folder that is named after all the kernel sources, under a lock.
It also runs whatever bytes it finds there, so each of its files has a checksum beside it.
"""

import functools
import hashlib
import logging
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core import event

from nbllm import host

log = logging.getLogger(__name__)

#: Someone who switches between two versions should not wait for the compiler each time.
OTHER_VERSION_SECONDS = 7 * 86_400
_VERSION = re.compile(r"-([0-9a-f]{16})(?:[-.]|$)")


@functools.cache
def sources_digest() -> str:
    package = Path(__file__).parent.parent
    digest = hashlib.sha256(numba.__version__.encode())
    for source in sorted([*package.glob("backends/**/*.py"), *package.glob("dtypes/*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def prune(kernels: Path) -> None:
    """Deletes other versions' kernels, except those of the last one used, if that was lately."""
    with suppress(OSError):  # another run may be pruning too
        (kernels / f"used-{sources_digest()}").touch()
        stamps = sorted(kernels.glob("used-*"), key=lambda stamp: -stamp.stat().st_mtime)
        recent = [x for x in stamps[:2] if time.time() - x.stat().st_mtime < OTHER_VERSION_SECONDS]
        kept = {sources_digest(), *(stamp.name.removeprefix("used-") for stamp in recent)}
        for path in kernels.iterdir():
            if (version := _VERSION.search(path.name)) and version[1] not in kept:
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)


@functools.cache
def kernel_folder(target: str) -> Path | None:
    """The folder of a target's kernels, or None if it cannot be written."""
    try:
        kernels = host.private_cache("kernels")
    except OSError as error:
        log.warning(
            "Kernels cannot be cached in %s (%s), so every run compiles them. "
            "Set NBLLM_CACHE_DIR to a writable folder.",
            host.cache_folder(),
            error.strerror,
        )
        return None
    prune(kernels)
    return kernels / f"{target}-{sources_digest()}"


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
    previous = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        yield
    finally:
        numba.config.CACHE_DIR = previous


def _numba_files(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yields each of Numba's cache files with the file of its checksum."""
    return ((path, path.with_name(f"{path.name}.crc")) for path in folder.glob("*/*.nb[ci]"))


def _checksum(path: Path) -> bytes:
    return zlib.crc32(path.read_bytes()).to_bytes(4)


@functools.cache
def _remove_damaged_files(folder: Path) -> None:
    """Deletes the files whose checksums fail, which Numba then compiles again."""
    files = _numba_files(folder)
    damaged = [path for path, crc in files if not crc.exists() or crc.read_bytes() != _checksum(path)]
    if damaged:
        log.warning("The kernel cache in %s is damaged (%s); rebuilding that part.", folder, damaged[0].name)
    for path in damaged:
        path.unlink()


def _add_checksums(folder: Path) -> None:
    for path, crc in _numba_files(folder):
        if not crc.exists() or crc.stat().st_mtime_ns <= path.stat().st_mtime_ns:
            crc.write_bytes(_checksum(path))


def _load_or_compile[Compiled](compile_kernel: Callable[[bool], Compiled], folder: Path) -> Compiled:
    _remove_damaged_files(folder)
    try:
        return compile_kernel(True)
    except (numba.core.errors.NumbaError, OSError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        log.warning("The kernel cache in %s is damaged (%s); rebuilding it.", folder, str(error))
        shutil.rmtree(folder, ignore_errors=True)
        return compile_kernel(True)


def compile_cached[Compiled](compile_kernel: Callable[[bool], Compiled], target: str) -> Compiled:
    """Calls `compile_kernel(cache)`, which must hand that flag to Numba and compile at once."""
    folder = kernel_folder(target)
    with event.install_listener("numba:compile", _CompileNotice()):
        if folder is not None:
            # The timer calls back only if something was compiled. A subroutine raises no "numba:compile".
            adding_checksums = event.install_timer("numba:run_pass", lambda _: _add_checksums(folder))
            # A full disk only costs time.
            with suppress(OSError), FileLock(f"{folder}.lock"), _numba_cache_in(folder), adding_checksums:
                return _load_or_compile(compile_kernel, folder)
        return compile_kernel(False)


def cached_bytes(make: Callable[[], bytes], target: str, name: str) -> bytes:
    """Returns the cached bytes if their checksum holds, and otherwise makes and caches them."""
    folder = kernel_folder(target)
    if folder is None:
        return make()
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(f"{folder}-{name}.lock"))
            stored = (folder / name).read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return stored[32:]
        made = make()
        with suppress(OSError):  # a full disk only costs the next run its time
            folder.mkdir(exist_ok=True)
            (folder / name).write_bytes(hashlib.sha256(made).digest() + made)
        return made
