"""Makes one file operation fail, chosen by its place among those of a run."""

import builtins
import errno
import io
import os
import threading
from contextlib import contextmanager

import pytest

ERRORS = (errno.ENOSPC, errno.EACCES, errno.ENOENT)
ON_PATHS = ("open", "stat", "replace", "rename", "unlink", "mkdir", "rmdir", "scandir", "statvfs")
ON_DESCRIPTORS = ("fsync", "dup")


class Faults:
    """With no `failing` place, it only lists the operations."""

    def __init__(self, folder, failing=None, code=0):
        self.folder, self.failing, self.code = str(folder), failing, code
        self.operations = []

    def is_ours(self, path):
        return isinstance(path, str | os.PathLike) and os.path.abspath(path).startswith(self.folder)  # noqa: PTH100

    def happen(self, name, path=None):
        if threading.current_thread() is threading.main_thread():
            self.operations.append(name)
            if len(self.operations) - 1 == self.failing:
                raise OSError(self.code, os.strerror(self.code), path and os.fspath(path))

    def wrap(self, name, function):
        def call(first=".", *arguments, **options):
            if name in ON_DESCRIPTORS:
                self.happen(name)
            elif self.is_ours(first):
                self.happen(name, first)
            return function(first, *arguments, **options)

        return call

    def wrap_open(self, real):
        faults = self

        class Raw(io.FileIO):
            def write(self, data):
                """A write that fails has put half of its bytes on the disk."""
                try:
                    faults.happen("write")
                except OSError:
                    super().write(bytes(data)[: len(data) // 2])
                    raise
                return super().write(data)

        def opened(path, mode="r", buffering=-1, encoding=None, errors=None, newline=None, **options):
            if not self.is_ours(path) or options:
                return real(path, mode, buffering, encoding, errors, newline, **options)
            self.happen("open", path)
            if mode[0] == "r":
                return real(path, mode, buffering, encoding, errors, newline)
            file = io.BufferedWriter(Raw(path, mode[0]), 2**18)
            return file if "b" in mode else io.TextIOWrapper(file, encoding, errors, newline)

        return opened

    @contextmanager
    def active(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in (*ON_PATHS, *ON_DESCRIPTORS):
                if hasattr(os, name):
                    patch.setattr(os, name, self.wrap(name, getattr(os, name)))
            opened = self.wrap_open(io.open)
            patch.setattr(io, "open", opened)
            patch.setattr(builtins, "open", opened)
            yield self
