"""A job's hold on its files: it owns its outputs, and notices when an input changes.

Outside a job, nothing is claimed or watched.
"""

import contextvars
import gc
import glob
import hashlib
import logging
import mmap
import os
import secrets
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from nbllm.errors import ChangedInputError, NbllmError
from nbllm.settings.flag_names import naming_settings

log = logging.getLogger(__name__)

type Fingerprint = tuple[int, int, int]
#: With what is added to it, a name of so many characters stays within the 255 bytes that systems allow.
_LONGEST_NAME = 40


def fingerprint(file: Path | int) -> Fingerprint | None:
    """Gives the inode, size and time of change. None if the system cannot tell."""
    try:
        status = os.stat(file)  # noqa: PTH116  (Path takes no descriptor)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Watch:
    """Notices that a file has been written to."""

    def __init__(self, name: str, file: Path | int) -> None:
        """A descriptor follows its file, so a new file under the same name is no change to it."""
        self.name = name
        self._file: Path | int | None = file
        self._before = fingerprint(file)
        self._has_changed = False

    @property
    def has_changed(self) -> bool:
        if self._file is not None and self._before and not self._has_changed:
            self._has_changed = fingerprint(self._file) not in (None, self._before)
        return self._has_changed

    @property
    def is_over(self) -> bool:
        """Whether the watch has ended without seeing a change."""
        return self._file is None and not self._has_changed

    def end(self) -> None:
        """Ignores whatever happens to the file from now on."""
        self._has_changed = self.has_changed
        file = self._file
        self._file = None
        if isinstance(file, int):
            os.close(file)


def _hidden_name(target: Path) -> str:
    if len(target.name) <= _LONGEST_NAME:
        return f".{target.name}"
    return f".{target.name[:_LONGEST_NAME]}-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]}"


def partial_name(target: Path) -> Path:
    """Gives the name that a file has until it is whole."""
    return target.with_name(f"{_hidden_name(target)}.{secrets.token_hex(4)}.part")


class Claim:
    """Keeps other runs away from an output, and clears what a killed one left half written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._target = path.resolve()
        self._lock = FileLock(self._target.with_name(f"{_hidden_name(self._target)}.lock"), blocking=False)
        self._before = fingerprint(self._target)

    def take(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise NbllmError(
                f"Another run is writing {self.path}. Wait for it to end, or choose another name."
            ) from None
        except (OSError, NotImplementedError):  # some network drives have no locks
            log.warning("%s cannot be locked, so make sure that no other run writes it.", self.path)
        else:
            self._remove_partial_files()
        if self._target.is_file():
            self._require_replaceable()
            log.info("%s exists already, and will be replaced.", self.path)

    def _require_replaceable(self) -> None:
        """Windows replaces no file that is open, which a run would otherwise learn only at its end."""
        if sys.platform == "win32":
            try:
                self._target.replace(self._target)
            except PermissionError:
                raise NbllmError(
                    f"Cannot write {self.path}: it is read-only, or a program such as a server has it open. "
                    "Close that program, or choose another name."
                ) from None

    def _remove_partial_files(self) -> None:
        pattern = f"{glob.escape(_hidden_name(self._target))}.{'[0-9a-f]' * 8}.part"
        with suppress(OSError):
            for partial in self._target.parent.glob(pattern):
                if partial.is_dir():
                    shutil.rmtree(partial)
                else:
                    partial.unlink()

    @property
    def is_written(self) -> bool:
        return fingerprint(self._target) not in (None, self._before)

    def release(self) -> None:
        if self._lock.is_locked:
            # First, since afterwards the file may be another run's lock. On Windows, filelock removes it.
            with suppress(OSError):
                Path(self._lock.lock_file).unlink()
            with suppress(OSError):
                self._lock.release()


class _Job(ExitStack):
    def __init__(self, is_dry_run: bool) -> None:
        super().__init__()
        self.is_dry_run = is_dry_run
        self.claims: dict[Path, Claim] = {}
        self.watches: list[Watch] = []

    def describe_outputs(self, said: str) -> str:
        """Says which outputs were written, if any was and `said` does not name it."""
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
    """Decorates each public function. A job that fails says which of its outputs it wrote."""
    _unmap_unused_files()  # those of a job that failed
    with naming_settings(), _Job(dry_run) as running:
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


def watch_mapping(path: Path, descriptor: int, mapping: mmap.mmap) -> None:
    """Watches a file for as long as its mapping lives."""
    if running := _CURRENT.get():
        watch = Watch(str(path), os.dup(descriptor))
        weakref.finalize(mapping, watch.end)
        running.watches.append(watch)


def current_watches() -> list[Watch]:
    running = _CURRENT.get()
    return list(running.watches) if running else []


def watch_again(watches: Sequence[Watch]) -> None:
    """Makes this job guard the files that an earlier job mapped."""
    if running := _CURRENT.get():
        running.watches += watches
    require_unchanged()


@contextmanager
def watching(files: Sequence[tuple[str, Path]]) -> Iterator[None]:
    """Watches files that are read within, perhaps several times. Each comes with its name for the user."""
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
    """Stops the job if an input has changed. No figure or file is given out without this check."""
    if not (running := _CURRENT.get()):
        return
    running.watches = [watch for watch in running.watches if not watch.is_over]
    for watch in running.watches:
        if watch.has_changed:
            raise ChangedInputError(
                f"{watch.name} was changed while it was being read, so the run stopped. "
                "Nothing that was computed after the change has been kept."
            )
