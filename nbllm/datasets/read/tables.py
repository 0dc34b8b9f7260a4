"""Reads the rows of CSV and TSV files as records."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbllm.datasets.notices import NoteAt, Notice, RecordError
from nbllm.datasets.read.records import Row, Schema
from nbllm.datasets.read.values import plain_name
from nbllm.errors import NbllmError
from nbllm.text.reading import LONGEST_RECORD, TextFile, too_long

#: A title and notes may stand above the header.
LINES_SEARCHED = 20
#: A header that holds several of these is split at the first in this order.
_SEPARATORS = "\t;,|"
_LONGEST_HEADER = 10_000
#: The sniffer sees only so many characters, as its time can grow with their square.
_SNIFFED = 1000
#: The separator for a table of one column, whose commas are text.
_NO_SEPARATOR = "\x1f"
_ABOVE_HEADER = Notice("is above the header, and is skipped", logging.INFO, subject="line")
_JOINED_ROWS = Notice(
    "has quotes that join rows, though every line is a whole row. If the quotes are text, double them",
    subject="file",
)
_SPILLED = Notice(
    "has a space at the start of an unused cell. If the cell before it has a comma, it needs quotes",
    subject="row",
)


@dataclass(frozen=True)
class Header:
    lines_above: int
    separator: str
    names: list[str]
    #: A space follows each separator.
    is_spaced: bool


def is_named(column: str) -> bool:
    return not re.fullmatch(r"(column|unnamed:)_\d+|", column)


def split_line(line: str) -> tuple[str, list[str]]:
    """Finds the separator of one line of a table, and returns it with the line's cells."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        separator = sniffer.sniff(line[:_SNIFFED], _SEPARATORS).delimiter
    except csv.Error:
        separator = _NO_SEPARATOR
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return (separator if len(cells) > 1 else _NO_SEPARATOR), cells


def _possible_headers(lines: list[str]) -> Iterator[Header]:
    for lines_above, line in enumerate(lines):
        if len(line) < _LONGEST_HEADER and "\r" not in line:
            separator, cells = split_line(line)
            is_spaced = line.count(f"{separator} ") == line.count(separator)
            yield Header(lines_above, separator, list(map(plain_name, cells)), is_spaced)


def find_header(lines: list[str], schema: Schema) -> Header | None:
    """Finds the line that names the fields of a known kind of record and has the most columns."""
    known = (header for header in _possible_headers(lines) if schema.knows(header.names))
    return max(known, key=lambda header: sum(map(bool, header.names)), default=None)


def _header_of_two(lines: list[str]) -> Header | None:
    """Finds a header of two unknown names. A title differs from one by the space after its comma."""
    several = [header for header in _possible_headers(lines) if sum(map(is_named, header.names)) > 1]
    if not several:
        return None
    first = several[0]
    later = [header for header in several if header.lines_above > first.lines_above]
    if first.is_spaced and len(later) > 1 and not any(header.is_spaced for header in later[:3]):
        first = later[0]
    return first if sum(map(is_named, first.names)) == 2 else None


def _rows(file: TextFile, header: Header, quoted: bool) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Yields each row's line number, with its cells or the error in its quotes."""
    row_size = 0
    has_ended = False

    def lines() -> Iterator[str]:
        """Notes what csv has asked for, since its errors are all of one type."""
        nonlocal row_size, has_ended
        for line in itertools.islice(file.lines(), header.lines_above + 1, None):
            row_size += len(line)
            yield line
        has_ended = True

    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    reader = csv.reader(
        lines(),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    while True:
        line = header.lines_above + reader.line_num + 2
        row_size = 0
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if row_size > LONGEST_RECORD:
                raise too_long(f"{file.name}, line {line}") from None
            if has_ended and header.separator != "\t":
                raise NbllmError(
                    f"{file.name}, line {line}: a quote is never closed, so the rows after it cannot be read."
                ) from None
            yield line, error


def _uses_quotes(file: TextFile, header: Header) -> bool:
    """Excel and pandas quote the cells of a tab-separated file. Sheets leaves its quotes as plain text."""
    if header.separator != "\t":
        return True
    return not any(isinstance(row, csv.Error) for _, row in _rows(file, header, quoted=True))


def _separator_advice(separator: str, names: list[str]) -> str:
    """Names the separator if the header holds another too, since it may be the wrong one."""
    if separator == _NO_SEPARATOR or set(_SEPARATORS).isdisjoint("".join(names)):
        return ""
    return f". The header is split at {separator!r}; if that is part of a column's name, rename the column"


def _header_of(file: TextFile, top: list[str], schema: Schema) -> Header:
    header = find_header(top, schema) or _header_of_two(top)
    if header is None:
        first = next(line for line in top if line.strip()).strip()[:100]
        advice = "" if "\r" in first else _separator_advice(*split_line(first))
        raise NbllmError(
            f"{file.name} begins with {first!r}, and its header needs {schema.expected()}{advice}."
        )
    for name in schema.fitted(header.names).names_read(header.names):
        if header.names.count(name) > 1:
            raise NbllmError(f"{file.name} has two columns named {name!r}. Rename one.")
    return header


def _data_rows(file: TextFile, header: Header, note: NoteAt) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Yields the rows that hold data, and then checks that stray quotes have not joined any."""
    width = len(header.names)
    first_joined = None
    every_line_is_a_row = width > 1
    for line, row in _rows(file, header, _uses_quotes(file, header)):
        if isinstance(row, list):
            if not "".join(row).strip(" \t\x1a") or _is_header(row, header.names):
                continue  # a blank row, or the header again where files were joined
            if every_line_is_a_row:
                lines = header.separator.join(row).split("\n")
                every_line_is_a_row = all(each.count(header.separator) == width - 1 for each in lines if each)
                if len(lines) > 1 and first_joined is None:
                    first_joined = line
        yield line, row
    if not (every_line_is_a_row and first_joined):
        return
    if header.separator == "\t":
        raise NbllmError(
            f"{file.name}, line {first_joined}: a quote either joins the next lines into one cell or is "
            "text, and a tab-separated file does not say which. Save it as CSV."
        )
    note(_JOINED_ROWS, f"line {first_joined}")


def table_records(file: TextFile, schema: Schema, note: NoteAt) -> Iterator[tuple[str, Any]]:
    """Yields the place of each row of a CSV or TSV file, with its `Row` or its `RecordError`."""
    top = list(itertools.islice(file.lines(), LINES_SEARCHED))
    if not "".join(top).strip():
        return
    header = _header_of(file, top, schema)
    for line, text in enumerate(top[: header.lines_above], 1):
        if text.strip(_SEPARATORS + " \n"):
            note(_ABOVE_HEADER, f"line {line}")
    names = header.names
    keys = [name if name and name not in names[:at] else f"column {at + 1}" for at, name in enumerate(names)]
    used = schema.fitted(names).names_read(names)
    # An unquoted comma spills the rest of a cell into the next column, where nothing else would show it.
    spill_columns = [at for at in range(1, len(names)) if names[at - 1] in used and names[at] not in used]
    last_named = max(at for at, name in enumerate(names) if name)
    for line, row in _data_rows(file, header, note):
        place = f"line {line}"
        if isinstance(row, csv.Error):
            yield place, RecordError(f"its quotes are out of place ({row})")
        elif len(row) <= last_named or "".join(row[len(names) :]).strip():
            counts = f"it has {len(row)} cells and the header {len(names)}"
            advice = _separator_advice(header.separator, names)
            yield place, RecordError(f"{counts}; a cell with a separator needs quotes{advice}")
        else:
            has_spilled = any(re.match(r" \S", row[at]) for at in spill_columns if at < len(row))
            if has_spilled and header.separator == ",":
                note(_SPILLED, place)
            yield place, Row(zip(keys, row, strict=False))


def _is_header(row: list[str], names: list[str]) -> bool:
    if len(row) != len(names):
        return False
    return all(len(cell) < 200 and plain_name(cell) == name for cell, name in zip(row, names, strict=True))
