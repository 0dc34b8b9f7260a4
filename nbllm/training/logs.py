"""The files that follow a run's history: the log of JSON lines, and TensorBoard's events."""

import functools
import importlib.util
import json
import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbllm import cluster, file_guards
from nbllm.errors import NbllmError, WriteError
from nbllm.formats.output import refuse_ollamas_folder, rehearse_writing, writing
from nbllm.settings import PathLike
from nbllm.settings.stepping import SteppingSettings

log = logging.getLogger(__name__)

LOG_VERSION = 1
type Line = dict[str, Any]


class Log(ABC):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines_written = 0
        self._has_failed = False

    @abstractmethod
    def _write(self, lines: Sequence[Line], is_start: bool) -> None: ...

    def catch_up(self, lines: Sequence[Line]) -> None:
        """The first call starts the file again, which drops any lines from after the checkpoint."""
        if self._lines_written == len(lines):
            return
        start = self._lines_written if os.path.exists(self._path) else 0  # noqa: PTH110  (which never raises)
        try:
            with writing(self._path):
                self._write(lines[start:], is_start=not start)
            self._lines_written = len(lines)
        except WriteError as error:
            if not self._has_failed:
                log.warning(
                    "%s The run goes on, and writes the whole log if that becomes possible.", str(error)
                )
            self._lines_written = 0
            self._has_failed = True


class JsonLog(Log):
    def _write(self, lines: Sequence[Line], is_start: bool) -> None:
        with self._path.open("wb" if is_start else "ab") as file:
            file.write("".join(json.dumps(line | {"version": LOG_VERSION}) + "\n" for line in lines).encode())


class TensorBoardLog(Log):
    """Each start or resumption has a file of its own in the folder, with the whole history so far."""

    _writer: Any = None

    def _write(self, lines: Sequence[Line], is_start: bool) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        if is_start:
            self._writer = EventFileWriter(str(self._path), filename_suffix=".nbllm")
            file_guards.at_exit(functools.partial(_close, self._writer))
            # A session's start makes TensorBoard forget the steps of earlier files.
            start = SessionLog(status=SessionLog.START)
            self._writer.add_event(Event(wall_time=time.time(), step=0, session_log=start))
        for line in lines:
            self._writer.add_event(_event_of(line))
        self._writer.flush()


def _close(writer: Any) -> None:
    with suppress(OSError):  # a failure to write has been reported already
        writer.close()


def _event_of(line: Line) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    event = Event(wall_time=time.time(), step=line["step"] if "step" in line else line["after_step"])
    for key, value in line.items():
        if key not in ("step", "after_step") and value is not None:
            tag = f"train/{key}" if "step" in line else key.replace("_", "/", 1)
            event.summary.value.add(tag=tag, simple_value=value)
    return event


def check_tensorboard(settings: SteppingSettings, model: PathLike) -> None:
    """Fails before the long work if the events could not be written."""
    if settings.tensorboard is None:
        return
    folder = Path(settings.tensorboard)
    refuse_ollamas_folder(folder, [model])
    if importlib.util.find_spec("tensorboard") is None:
        raise NbllmError("--tensorboard needs the extra: pip install '.[tensorboard]'")
    with writing(folder):
        nearest = next(each for each in (folder.resolve(), *folder.resolve().parents) if each.exists())
        if not nearest.is_dir():
            raise NbllmError(f"Cannot write the folder {folder}: {nearest} is a file.")
        rehearse_writing(nearest / folder.resolve().name)


def logs_of(settings: SteppingSettings) -> list[Log]:
    logs: list[Log] = []
    if settings.log:
        logs.append(JsonLog(Path(settings.log)))
    if settings.tensorboard is not None:
        logs.append(TensorBoardLog(Path(settings.tensorboard)))
    return logs if cluster.current().is_first else []
