"""Notices that a file has been written to, by its size and its time of change."""

import os
from pathlib import Path
from typing import TypeAlias

Fingerprint: TypeAlias = tuple[int, int, int]


def fingerprint(file: Path | int) -> Fingerprint | None:
    """Of a path or a descriptor. None if the system cannot tell, as for a file that is gone."""
    try:
        status = os.stat(file)  # noqa: PTH116  (Path takes no descriptor)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Watch:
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
        """It has ended, and saw no change."""
        return self._file is None and not self._has_changed

    def end(self) -> None:
        """What happens to the file from now on does not matter."""
        self._has_changed = self.has_changed
        file = self._file
        self._file = None
        if isinstance(file, int):
            os.close(file)
