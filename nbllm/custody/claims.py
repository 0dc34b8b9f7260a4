"""Keeps other runs away from an output, and clears what a killed one left half written."""

import glob
import hashlib
import logging
import os
import secrets
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from nbllm.custody.watches import fingerprint
from nbllm.errors import NbllmError

log = logging.getLogger(__name__)

#: With what is added to it, a name of so many characters stays within the 255 bytes that systems allow.
_LONGEST_NAME = 40


def _hidden_name(target: Path) -> str:
    if len(target.name) <= _LONGEST_NAME:
        return f".{target.name}"
    return f".{target.name[:_LONGEST_NAME]}-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]}"


def partial_name(target: Path) -> Path:
    """Where a file is written until it is whole."""
    return target.with_name(f"{_hidden_name(target)}.{secrets.token_hex(4)}.part")


class Claim:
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
