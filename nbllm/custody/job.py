"""The files of the job that is running. Outside a job, nothing is claimed or watched."""

import contextvars
import gc
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nbllm.custody import bus_errors
from nbllm.custody.claims import Claim
from nbllm.custody.watches import Watch
from nbllm.errors import ChangedInputError, NbllmError


class _Job(ExitStack):
    def __init__(self, is_dry_run: bool) -> None:
        super().__init__()
        self.is_dry_run = is_dry_run
        self.claims: dict[Path, Claim] = {}
        self.watches: list[Watch] = []

    def describe_outputs(self, said: str) -> str:
        """What the user could not know from `said`. It is empty if nothing was written."""
        unsaid = [claim for claim in self.claims.values() if str(claim.path) not in said]
        if not any(claim.is_written for claim in unsaid):
            return ""
        return " ".join(f"{x.path} was {'written' if x.is_written else 'not written'}." for x in unsaid)


_CURRENT = contextvars.ContextVar[_Job | None]("job", default=None)
_OTHER_INPUTS = contextvars.ContextVar[tuple[str, ...]]("other_inputs", default=())
other_inputs = _OTHER_INPUTS.get


@contextmanager
def protecting(*paths: str) -> Iterator[None]:
    """No job within may write these files, which its caller has read."""
    token = _OTHER_INPUTS.set(paths)
    try:
        yield
    finally:
        _OTHER_INPUTS.reset(token)


@contextmanager
def _naming_the_cause() -> Iterator[None]:
    try:
        yield
    except ChangedInputError:
        raise
    except Exception as error:
        require_unchanged()  # whatever else went wrong may have come from that
        # A reader that has left a pipe is for the caller to handle.
        if isinstance(error, OSError) and error.errno and not isinstance(error, BrokenPipeError):
            subject = f"Cannot use {error.filename}" if error.filename else "A file operation failed"
            raise NbllmError(f"{subject}: {error.strerror}.") from error
        if isinstance(error, UnicodeEncodeError) and error.encoding == sys.getfilesystemencoding() != "utf-8":
            raise NbllmError(
                f"This system's locale cannot encode the name {error.object[:200]}. Set PYTHONUTF8=1."
            ) from error
        raise
    require_unchanged()


def _unmap_unused_files() -> None:
    """Windows neither replaces nor deletes a mapped file, and a cycle of references can keep a map alive."""
    if sys.platform == "win32" and _CURRENT.get() is None:
        gc.collect()


@contextmanager
def job(dry_run: bool = False) -> Iterator[None]:
    """It decorates each public function. A job that fails says which of its outputs it wrote."""
    _unmap_unused_files()  # those of a job that failed
    with _Job(dry_run) as running, bus_errors.outliving_truncation():
        running.callback(_unmap_unused_files)
        running.callback(_CURRENT.reset, _CURRENT.set(running))
        try:
            with _naming_the_cause():
                yield
        except BaseException as error:
            said = " ".join([str(error), *getattr(error, "__notes__", ())])
            if outputs := running.describe_outputs(said):
                if isinstance(error, NbllmError):
                    raise error.followed_by(outputs) from None
                error.add_note(outputs)
            raise


def owns_outputs() -> bool:
    running = _CURRENT.get()
    return running is not None and not running.is_dry_run


def at_exit(callback: Callable[[], object]) -> None:
    if running := _CURRENT.get():
        running.callback(callback)


def claim(path: Path) -> None:
    """Makes `path` this job's output until it ends."""
    running = _CURRENT.get()
    if running and not running.is_dry_run and path.resolve() not in running.claims:
        running.claims[path.resolve()] = taken = Claim(path)
        running.callback(taken.release)
        taken.take()


def watch_mapping(path: Path, descriptor: int, mapping: mmap.mmap, address: int) -> None:
    """For as long as the mapping lives."""
    if running := _CURRENT.get():
        watch = Watch(str(path), os.dup(descriptor))
        weakref.finalize(mapping, watch.end)
        running.watches.append(watch)
        bus_errors.register(mapping, address, watch)


@contextmanager
def watching(files: Sequence[tuple[str, Path]]) -> Iterator[None]:
    """For files that are read within, perhaps several times. Each comes with its name for the user."""
    running = _CURRENT.get()
    watches = [Watch(*each) for each in files]
    if running:
        running.watches += watches
    try:
        yield
    finally:
        for watch in watches:
            watch.end()
    require_unchanged()


def require_unchanged() -> None:
    """It is called before any figure or file is given out."""
    if not (running := _CURRENT.get()):
        return
    running.watches = [watch for watch in running.watches if not watch.is_over]
    for watch in running.watches:
        if watch.has_changed:
            raise ChangedInputError(
                f"{watch.name} was changed while it was being read, so the run stopped. "
                "Nothing that was computed after the change has been kept."
            )
