"""Keeps compiled kernels on disk, so that a machine compiles each of them once.

Numba's own cache misses edits to a callee in another file, fails where no folder is writable and has no
lock. So it is pointed at a private folder that is named after all the kernel sources, under a lock.
"""

import functools
import hashlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    folder = host.cache_folder() / "kernels" / f"{target}-{sources_digest()}"
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # private: the files are pickles
        tempfile.TemporaryFile(dir=folder.parent).close()
    except OSError as error:
        log.warning(
            "Kernels cannot be cached in %s (%s), so every run compiles them. "
            "Set NBLLM_CACHE_DIR to a writable folder.",
            folder.parent,
            error.strerror,
        )
        return None
    return folder


class _CompileNotice(event.Listener):
    given = False

    def on_start(self, _: Any) -> None:
        if not self.given:
            self.given = True
            log.info("Compiling kernels for this machine. This happens once and takes under a minute.")

    def on_end(self, _: Any) -> None:
        pass


_notice = _CompileNotice()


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
    with event.install_listener("numba:compile", _notice):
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
