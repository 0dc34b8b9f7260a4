"""The replies that a job has finished, kept beside its output so that the same command can go on."""

import logging
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path

import msgspec

from nbllm import file_guards
from nbllm.errors import NbllmError, WriteError
from nbllm.file_guards import partial_name
from nbllm.formats.output import check_output, writing
from nbllm.formats.snapshot import digest

log = logging.getLogger(__name__)

_PRIVATE = stat.S_IRUSR | stat.S_IWUSR


class _Line(msgspec.Struct, array_like=True):
    #: A digest of the names of the model and the data, and the day that the chat template was given.
    command: str
    day: date
    #: A digest of all that the reply depends on, and its prompt's place among the prompts.
    key: str
    number: int
    tokens: list[int]
    #: Each token's cross-entropy, if the job has noted that.
    losses: list[float] = []


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), _PRIVATE)


def _read_lines(path: Path) -> list[_Line]:
    if not os.path.lexists(path):
        return []
    found = path.lstat()
    if not stat.S_ISREG(found.st_mode) or (hasattr(os, "getuid") and found.st_uid != os.getuid()):
        raise NbllmError(f"Cannot keep replies in {path}: it is not a file of yours. Choose another output.")
    lines = []
    for text in path.read_bytes().splitlines():
        with suppress(msgspec.DecodeError):  # a run that is killed may leave half a line
            lines.append(msgspec.json.decode(text, type=_Line))
    return lines


class KeptReplies:
    """Lines are only ever added, so a command that is mistyped and stopped costs the first one nothing."""

    def __init__(self, output: Path, names: Sequence[object], inputs: Sequence[object]) -> None:
        """`names` are those of the model and the data. The job must have claimed `output`."""
        self.output = output
        self.path = partial_name(output.resolve()).with_suffix("").with_suffix(".replies")
        self._lines = _read_lines(self.path)
        check_output(self.path, inputs)
        self._command = digest(names)
        days = [line.day for line in self._lines if line.command == self._command]
        #: Some templates put the date into the prompt, and a run may go on after midnight.
        self.today = days[-1] if days else date.today()
        self._can_write = True
        #: In the replies that were taken from an earlier run.
        self.reused_tokens = 0

    def finished(self, key: str) -> dict[int, tuple[list[int], list[float]]]:
        """The replies of earlier runs with their losses, by the numbers of their prompts."""
        replies = {line.number: (line.tokens, line.losses) for line in self._lines if line.key == key}
        self.reused_tokens += sum(len(tokens) for tokens, _ in replies.values())
        if replies:
            log.info("Going on with the %s replies that are kept in %s.", f"{len(replies):,}", self.path)
        return replies

    def add(self, key: str, number: int, tokens: list[int], losses: list[float]) -> None:
        if not self._can_write:
            return
        file_guards.require_unchanged()
        line = msgspec.json.encode(_Line(self._command, self.today, key, number, tokens, losses))
        try:
            with writing(self.path), open(self.path, "ab", opener=_open_privately) as file:
                file.write(b"\n" + line)  # the line before may be unfinished
        except WriteError as error:
            self._can_write = False
            log.warning("%s The run goes on, but a stop would lose its further replies.", str(error))

    @contextmanager
    def reassuring(self) -> Iterator[None]:
        """Tells a user who stops the job that its replies are safe."""
        try:
            yield
        except BaseException as error:
            if os.path.lexists(self.path):
                error.add_note(f"The finished replies are kept in {self.path}. The same command goes on.")
            raise

    def remove(self) -> None:
        with suppress(OSError):  # one that stays only takes space
            self.path.unlink()
