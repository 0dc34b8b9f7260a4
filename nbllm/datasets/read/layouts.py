"""Tells a file's format from its name or its first lines, and reads its records."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nbllm.datasets.notices import Notice, RecordError, Tally, reinterpreted
from nbllm.datasets.read.arrow import (
    ARROW_MAGICS,
    PARQUET_MAGIC,
    arrow_records,
    stored_classes,
    with_class_names,
)
from nbllm.datasets.read.files import RECORD_SUFFIXES, DataFile, suffix_of
from nbllm.datasets.read.json_records import PADDING, Parser, json_lines, json_values
from nbllm.datasets.read.messages import Conversation
from nbllm.datasets.read.pairs import main_content
from nbllm.datasets.read.records import Schema
from nbllm.datasets.read.tables import (
    LINES_SEARCHED,
    Header,
    find_header,
    is_named,
    table_records,
)
from nbllm.datasets.read.values import plain_name
from nbllm.errors import NbllmError
from nbllm.settings import TextSettings
from nbllm.settings.running import asking_for_replies
from nbllm.text.reading import TextFile

FORMAT_NAMES = {
    "text": "plain text",
    "jsonl": "JSON Lines",
    "json": "JSON",
    "parquet": "Parquet",
    "arrow": "Arrow",
    "csv": "CSV",
    "tsv": "TSV",
    "records": "Python",
}
#: The first records of a file tell which fields it has.
RECORDS_SURVEYED = 8
_COLUMNS = reinterpreted("is a set of columns, which is read as a row for each index", subject="record")


def _starts_with_record(file: TextFile, schema: Schema) -> bool:
    if next(file.chunks()).lstrip(PADDING).removeprefix("[").lstrip(PADDING).startswith("{"):
        parser = Parser(file)
        with suppress(NbllmError):
            record = parser.value(next(event for event in parser.events if event[0] == "start_map"))
            return schema.knows(list(map(plain_name, record)))
    return False


def looks_like_json_lines(file: TextFile) -> bool:
    start = next(file.chunks())
    return bool(re.match(r'\s*(\{ ?".*\},?[ \t\r]*\n\s*\{|\[ ?\{.*\][ \t\r]*\n\s*\[)', start))


def _header_in_text(file: TextFile, schema: Schema) -> Header | None:
    """Finds a table's header in a text. A text can quote a table, so with a suffix only line 1 counts."""
    lines = next(file.chunks()).lstrip().split("\n", LINES_SEARCHED)[:LINES_SEARCHED]
    header = find_header(lines[:1] if suffix_of(file.name) else lines, schema)
    if not header or len(header.names) < 2 or any(name.count("_") > 2 for name in header.names):
        return None  # a single word, or a sentence with commas
    return header


def format_of(file: DataFile, settings: TextSettings) -> str:
    """Names a file's format. An unknown suffix means plain text, unless the file plainly holds records."""
    if file.layout or settings.data_format or settings.verbatim:
        return file.layout or settings.data_format or "text"
    if file.start().startswith(PARQUET_MAGIC):
        return "parquet"
    if file.start().startswith(ARROW_MAGICS):
        return "arrow"
    schema = Schema(settings)
    found = RECORD_SUFFIXES.get(suffix_of(file.name))
    if found in ("json", "jsonl") or (found is None and _starts_with_record(file, schema)):
        # The content decides between the two, since each is often saved under the other's name.
        if looks_like_json_lines(file):
            return "jsonl"
        if re.match(r"\[|\{\s*\n", next(file.chunks()).lstrip()):
            return "json"
        return found or "jsonl"
    if found is None and (header := _header_in_text(file, schema)) and not header.is_spaced:
        return "tsv" if header.separator == "\t" else "csv"
    return found or "text"


def doubt_about_text(file: DataFile, settings: TextSettings, is_earlier: bool) -> Notice | None:
    """Returns a notice if a file that is read as plain text may hold records, or refuses the file."""
    if file.layout or settings.data_format or settings.verbatim:
        return None
    if looks_like_json_lines(file):
        if not (is_earlier or file.verbatim):
            raise NbllmError(
                f"{file.name} looks like JSON Lines, with no fields that nbllm knows. Give --data-format "
                "jsonl and name them with --field, or give --data-format text to read the JSON as prose."
            )
        return Notice("is read as plain text. If it is JSON Lines, give --data-format jsonl", subject="file")
    if _header_in_text(file, Schema(settings)):
        text = "is read as plain text. If it is a table, give --data-format csv"
        return reinterpreted(text, logging.WARNING, "file")
    return None


def _schema_for(
    file: DataFile, names: list[str], is_table: bool, settings: TextSettings, tally: Tally, is_earlier: bool
) -> Schema:
    schema = Schema(settings).fitted(names)
    columns = list(filter(is_named, names))
    kind = schema.kind_of(names)
    is_unclear = kind is None or (kind == "prompt" and settings.asks_for == "last reply")
    if not is_earlier and (label := schema.reply_to_text(names)):
        text = f"has a text and its {label!r}, which are read as the prompt and the reply"
        advice = "To read the texts as documents, give --data-kind text"
        tally.note(Notice(f"{text}. {advice}", logging.INFO, subject="file"), file.name)
        schema = Schema(settings, schema.fields | {"prompt": "text", "completion": label})
        schema.is_labelled_text = True
    elif is_table and len(columns) == 2 and is_unclear and settings.data_kind in (None, "completion"):
        prompt, completion = schema.for_two_columns(columns, knows_labels=not is_earlier)
        text = f"has two columns, so {prompt!r:.60} is read as the prompt and {completion!r:.60} as the reply"
        tally.note(Notice(f"{text}. To choose otherwise, give --field", subject="file"), file.name)
        schema = Schema(settings, schema.fields | {"prompt": prompt, "completion": completion})
    given = {field: plain_name(name) for field, name in settings.fields.items()}
    for field, name in schema.fields.items():
        if given.get(field) == plain_name(name):
            tally.fields_applied.add(field)
    tally.field_names = tally.field_names or names[:50]
    return schema


def records_of(
    file: DataFile, layout: str, settings: TextSettings, tally: Tally, is_earlier: bool = False
) -> tuple[Schema, Iterator[tuple[str, Any]]]:
    """Returns the schema that fits a file, and each record's place with its value or `RecordError`.

    `is_earlier` is as for `SampleReader`.
    """

    def note(notice: Notice, place: str) -> None:
        tally.note(notice, f"{file.name}, {place}")

    classes = file.classes
    records: Iterator[tuple[str, Any]]
    if layout == "text":  # a list of prompts
        records = ((f"line {at}", line.strip()) for at, line in enumerate(file.lines(), 1) if line.strip())
    elif layout in ("parquet", "arrow"):
        records = arrow_records(file, note)
        classes = stored_classes(file) | classes
    elif layout in ("jsonl", "records"):
        records = json_lines(file, "line" if layout == "jsonl" else "record")
    elif layout == "json":
        records = json_values(file, Schema(settings), note)
    else:
        records = table_records(file, Schema(settings), note)
    first = list(itertools.islice(records, RECORDS_SURVEYED))
    names = dict.fromkeys(
        plain_name(key) for _, record in first if isinstance(record, dict) for key in record
    )
    is_table = layout in ("csv", "tsv", "parquet", "arrow")
    schema = _schema_for(file, list(names), is_table, settings, tally, is_earlier)

    def rows() -> Iterator[tuple[str, Any]]:
        record: Any
        for place, record in itertools.chain(first, records):
            columns = schema.columns_of(record)
            if columns is None:
                yield place, record
                continue
            note(_COLUMNS, place)
            for at, values in enumerate(zip(*columns.values(), strict=True)):
                yield f"{place}, index {at}", record | dict(zip(columns, values, strict=True))

    # A reward function and a preference's label expect the numbers.
    used = set() if is_earlier else schema.names_read(names)
    classes = {column: each for column, each in classes.items() if column in used}
    chosen = itertools.islice(rows(), file.rows.start, file.rows.stop) if file.rows is not None else rows()
    return schema, (
        (place, with_class_names(record, classes, functools.partial(note, place=place)))
        for place, record in chosen
    )


def holds_only_prompts(file: DataFile, settings: TextSettings) -> bool:
    """Tells whether a file's first records are prompts with no replies, as those for rewards are."""
    layout = format_of(file, settings)
    if layout == "text" or settings.data_kind == "text" or "text" in settings.fields:
        return False
    with suppress(NbllmError, RecordError):  # reading the file in earnest will name the fault
        schema, records = records_of(file, layout, asking_for_replies(settings), Tally())
        first = [record for _, record in itertools.islice(records, RECORDS_SURVEYED)]
        if any(isinstance(x, str) or (isinstance(x, dict) and "text" in map(plain_name, x)) for x in first):
            return False
        contents = [main_content(schema.read(record, lambda _: None)[1]) for record in first]
        return bool(first) and all(isinstance(x, Conversation) and x.awaits_reply for x in contents)
    return False
