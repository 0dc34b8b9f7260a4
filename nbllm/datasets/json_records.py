"""Reads JSON Lines, a JSON array or a run of JSON values, one record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from nbllm.datasets.records import RecordError, Schema, plain_name
from nbllm.errors import NbllmError
from nbllm.text.reading import LONGEST_RECORD, TextFile, too_long

#: A byte-order mark stays behind where files were joined.
_PADDING = " \t\r\n\ufeff\x1a"
_NOT_PADDING = re.compile(f"[^{_PADDING}]")


def _cause(error: Exception) -> str:
    return f"it is not valid JSON ({getattr(error, 'msg', None) or 'too deep or too long a value'})"


def json_lines(file: TextFile) -> Iterator[tuple[str, Any]]:
    """Each record's place, and its value or its `RecordError`."""
    for number, line in enumerate(file.lines(), 1):
        if line := line.strip(_PADDING):
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                value = RecordError(_cause(error))
            yield f"line {number}", value


class Values:
    """Holds only as much of the file as the value that it is reading needs."""

    def __init__(self, file: TextFile) -> None:
        self._name, self._chunks = file.name, file.chunks()
        self._text, self._at, self.line = "", 0, 1

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed only a few times."""
        parts = [self._text[self._at :]]
        wanted, size = len(parts[0]), 0
        while size <= wanted and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            size += len(chunk)
        self._text, self._at = "".join(parts), 0
        return size > 0

    def _advance(self, to: int) -> None:
        self.line, self._at = self.line + self._text.count("\n", self._at, to), to

    def peek(self) -> str:
        """The next character that is not padding, or nothing at the end."""
        while not (found := _NOT_PADDING.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def skip(self, sign: str) -> bool:
        if is_next := self.peek() == sign:
            self._at += 1
        return is_next

    def error(self, cause: str, line: int) -> NbllmError:
        return NbllmError(f"{self._name}, line {line}: {cause}. The records after it cannot be told apart.")

    def take(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                line = self.line + self._text.count("\n", self._at, getattr(error, "pos", self._at))
                is_cut_off = "Unterminated" in str(error) or getattr(error, "pos", 0) > len(self._text) - 16
                if is_cut_off and len(self._text) - self._at > LONGEST_RECORD:
                    raise too_long(f"{self._name}, line {self.line}") from None
                if not is_cut_off or not self._read_more():
                    raise self.error(_cause(error), line) from None
            else:
                self._advance(end)
                return value


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool({"role", "from"} & set(map(plain_name, value)))


def json_values(file: TextFile, schema: Schema) -> Iterator[tuple[str, Any]]:
    """An array is opened, unless it is one conversation's turns. So is the only list of a wrapping object."""
    values = Values(file)
    while values.peek():
        place = f"line {values.line}"
        if not values.skip("["):
            value = values.take()
            is_unknown = isinstance(value, dict) and not schema.kind_of(list(map(plain_name, value)))
            lists = [each for each in value.values() if isinstance(each, list)] if is_unknown else []
            if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict) and not _is_turn(lists[0][0]):
                yield from ((f"record {number}", each) for number, each in enumerate(lists[0], 1))
            else:
                yield place, value
            continue
        turns, number = list[Any](), 0
        while not values.skip("]"):
            if not values.peek():
                raise NbllmError(f"{file.name} ends inside its JSON array, so it is probably truncated.")
            line, number, value = values.line, number + 1, values.take()
            if _is_turn(value) and len(turns) == number - 1 and schema.kind_of(list(value)) is None:
                turns.append(value)
            else:
                yield f"line {line}, record {number}", value
            if not values.skip(",") and values.peek() not in ("]", ""):
                raise values.error("a comma is missing", values.line)
        if turns:
            yield place, turns
