"""Reads JSON Lines, a JSON array or a run of JSON values, one record at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ijson

from nbllm.datasets.notices import NoteAt, RecordError
from nbllm.datasets.read.messages import is_turn
from nbllm.datasets.read.records import Schema
from nbllm.datasets.read.values import DEEPEST_VALUE, is_empty, plain_name, shallow_json, unused_fields
from nbllm.errors import NbllmError
from nbllm.text.reading import LONGEST_RECORD, TextFile, too_long

#: A byte-order mark stays behind where files were joined.
PADDING = " \t\r\n\ufeff\x1a"
_OPEN_STRING = r'"(?:[^"\\]++|\\.)*+'
_BEFORE_OPEN_STRING = re.compile(rf'(?:[^"]*+(?=")(?:{_OPEN_STRING}")?)*+', re.DOTALL)
_LEXEMES = re.compile(rf'{_OPEN_STRING}"?|NaN|-?Infinity|[\ufeff\x1a]|,(?=[{PADDING}]*\])', re.DOTALL)
#: ijson refuses NaN and infinities, and turns half of a surrogate pair into "?". Those are quoted behind a
#: NUL, and so is a string that itself begins with one.
_NEEDS_QUOTING = re.compile(r'[NI-]|"\\u0000|".*?\\u[dD]')
#: Without one of these, a piece needs no rewriting, which is slow.
_UNUSUAL = re.compile(rf"NaN|Infinity|[\ufeff\x1a]|\\u(?:0000|[dD])|,[{PADDING}]*\]")
_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_PARSE_ERRORS = ijson.JSONError, ValueError, ArithmeticError
_TRUNCATED = "a value is unfinished, so the file is probably truncated"


def _not_json(error: Exception) -> str:
    cause = "too deep a value" if isinstance(error, RecursionError) else getattr(error, "msg", error.args[0])
    text = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
    return f"it is not valid JSON ({text.splitlines()[0].rstrip('.'):.100})"


def json_lines(file: TextFile, unit: str = "line") -> Iterator[tuple[str, Any]]:
    """Yields each record's place, with its value or its `RecordError`."""
    for number, line in enumerate(file.lines(), 1):
        text = line.strip(PADDING).removesuffix(",")  # a comma stays where an array was cut into lines
        if not text:
            continue
        try:
            value = shallow_json(text)
        except (ValueError, RecursionError) as error:
            value = RecordError(_not_json(error))
        yield f"{unit} {number}", value


def _standard(lexeme: re.Match[str]) -> str:
    """Drops padding and a last comma. What only Python's json can read passes through ijson as a string."""
    if _NEEDS_QUOTING.match(lexeme[0]):
        with suppress(ValueError):  # ijson will report a broken string
            return json.dumps("\0" + json.dumps(json.loads(lexeme[0])))
    return lexeme[0] if lexeme[0].startswith('"') else " "


class Parser:
    """Gives ijson one line at a time, since its events do not say where they are."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self.line = 1
        self.in_array = False
        #: Where the value that is being built began, or None between values.
        self._value_line: int | None = None
        self._read_since_value = 0
        self.events = self._events()

    def _pieces(self) -> Iterator[str]:
        """Yields pieces that never end inside a string.

        The text that is held back doubles before each new scan, so a long string is scanned only a few times.
        """
        held = ""
        wanted = 0
        for chunk in self._file.chunks():
            held += chunk
            self._read_since_value += len(chunk)
            if self._read_since_value > 2 * LONGEST_RECORD:  # a wrapping object holds many records
                raise too_long(f"{self._file.name}, line {self._value_line or self.line}")
            if len(held) >= wanted and (whole := _BEFORE_OPEN_STRING.match(held)):
                yield whole[0]
                held = held[whole.end() :]
                wanted = 2 * len(held)
        yield held
        if '"' in _BEFORE_OPEN_STRING.sub("", held, count=1):  # outside an array, ijson would drop it
            raise self._error(_TRUNCATED)

    def _error(self, cause: str) -> NbllmError:
        return NbllmError(f"{self._file.name}, line {self.line}: {cause}. The rest cannot be read.")

    def _events(self) -> Iterator[tuple[str, Any]]:
        events = ijson.sendable_list()
        parser = ijson.get_backend("yajl2_c").basic_parse_coro(events, multiple_values=True)
        for piece in self._pieces():
            standard = _LEXEMES.sub(_standard, piece) if _UNUSUAL.search(piece) else piece
            for line in standard.encode().splitlines(keepends=True):
                try:
                    parser.send(line)
                except _PARSE_ERRORS as error:
                    yield from events  # the records before the error come first
                    comma = "a comma is missing, or " if self.in_array and not self._value_line else ""
                    raise self._error(comma + _not_json(error)) from None
                yield from events
                events.clear()
                self.line += line.count(b"\n")
        try:
            parser.close()
        except _PARSE_ERRORS:
            raise self._error(_TRUNCATED) from None
        yield from events

    def value(self, first: tuple[str, Any]) -> Any:
        """Builds the JSON value that begins with the event `first`."""
        self._value_line = self.line
        builder = ijson.ObjectBuilder()
        depth = 0
        for event, content in itertools.chain([first], self.events):
            if event == "number" and not isinstance(content, int):
                content = float(content)
            elif isinstance(content, str) and content.startswith("\0"):
                content = json.loads(content[1:])
            builder.event(event, content)
            depth += _NESTING.get(event, 0)
            if depth == 0:
                break
            if depth > DEEPEST_VALUE:
                raise self._error("it has too deep a value")
        self._value_line = None
        self._read_since_value = 0
        return builder.value


def _wrapped_key(value: Any, schema: Schema) -> str | None:
    """Finds the key of the only list in an object that merely wraps its records."""
    if not isinstance(value, dict) or schema.knows(list(map(plain_name, value))):
        return None
    keys = [key for key, each in value.items() if isinstance(each, list)]
    if len(keys) != 1 or not value[keys[0]]:
        return None
    first = value[keys[0]][0]
    return keys[0] if isinstance(first, dict) and not is_turn(first) else None


def json_values(file: TextFile, schema: Schema, note: NoteAt = lambda *_: None) -> Iterator[tuple[str, Any]]:
    """Yields the place and value of each record in a JSON file.

    An array holds records, unless it is one conversation's turns. So does the only list of a wrapping object.
    """
    if not any(chunk.strip(PADDING) for chunk in file.chunks()):
        return
    parser = Parser(file)
    for first in parser.events:
        place = f"line {parser.line}"
        if first[0] != "start_array":
            value = parser.value(first)
            key = _wrapped_key(value, schema)
            if key is None:
                yield place, value
                continue
            if others := [name for name, each in value.items() if name != key and not is_empty(each)]:
                note(unused_fields(others, " around its records")._replace(subject="file"), place)
            yield from ((f"record {number}", each) for number, each in enumerate(value[key], 1))
            continue
        turns: list[Any] = []
        parser.in_array = True
        starts = itertools.takewhile(lambda event: event[0] != "end_array", parser.events)
        for number, event in enumerate(starts, 1):
            line = parser.line
            value = parser.value(event)
            if len(turns) == number - 1 and is_turn(value) and not schema.knows(list(value)):
                turns.append(value)
            else:
                yield f"line {line}, record {number}", value
        parser.in_array = False
        if turns:
            yield place, turns
