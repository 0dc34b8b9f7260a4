"""Output files: checked before the work starts, and either written whole or not at all."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nbllm.errors import NbllmError
from nbllm.units import format_bytes


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a failure of the system under the file's name."""
    try:
        yield
    except OSError as error:
        raise NbllmError(f"Cannot write {path}: {error.strerror or error}.") from None


def check_output(path: Path, others: Iterable[object] = ()) -> None:
    """Fails unless `path` can be written without replacing any of `others` that is a path."""
    with writing(path):
        target = path.resolve()
        if target.is_dir():
            raise NbllmError(f"Cannot write {path}: it is a folder. Give a file name.")
        if target.exists() and not target.is_file():
            raise NbllmError(f"Cannot write {path}: it is not a regular file.")
        if not target.parent.is_dir():
            raise NbllmError(f"Cannot write {path}: the folder {target.parent} does not exist.")
        for other in (Path(other) for other in others if isinstance(other, str | os.PathLike)):
            exists = os.path.exists(other)  # noqa: PTH110  (Path.exists raises for a name that is too long)
            if other.resolve() == target or (exists and target.exists() and other.samefile(target)):
                raise NbllmError(
                    f"Writing {path} would overwrite {other}, which this run uses. Choose another name."
                )
        tempfile.TemporaryFile(dir=target.parent).close()


def check_space(path: Path, size: int, what: str = "") -> None:
    free = shutil.disk_usage(path.resolve().parent).free
    if size > free:
        subject = what or f"Cannot write {path}: it"
        raise NbllmError(
            f"{subject} takes {format_bytes(size)}, and {format_bytes(free)} is free on the disk."
        )


def _sync_folder(folder: Path) -> None:
    """So that the new name survives a loss of power. Not every system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A temporary name to write under. The file takes the name `path` only once it is whole and synced."""
    target = path.resolve()
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.part")
    with writing(path):
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(target)
            _sync_folder(target.parent)
        finally:
            temporary.unlink(missing_ok=True)
