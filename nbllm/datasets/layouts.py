"""Tells a file's format from its name or its first lines, and reads its records."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from nbllm.datasets.json_records import PADDING, Parser, json_lines, json_values
from nbllm.datasets.records import Schema, plain_name
from nbllm.datasets.sources import PARQUET_MAGIC
from nbllm.datasets.tables import find_header, parquet_records, table_records
from nbllm.errors import NbllmError
from nbllm.settings import TextSettings
from nbllm.text.reading import TextFile

FORMAT_NAMES = {"text": "plain text", "jsonl": "JSON Lines", "json": "JSON", "parquet": "Parquet"}
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv"}


def _starts_with_record(file: TextFile, schema: Schema) -> bool:
    if next(file.chunks()).lstrip(PADDING).removeprefix("[").lstrip(PADDING).startswith("{"):
        parser = Parser(file)
        with suppress(NbllmError):
            record = parser.value(next(event for event in parser.events if event[0] == "start_map"))
            return schema.kind_of(list(map(plain_name, record))) is not None
    return False


def looks_like_json_lines(file: TextFile) -> bool:
    return bool(re.match(r'\s*(\{ ?".*\}[ \t\r]*\n\s*\{|\[ ?\{.*\][ \t\r]*\n\s*\[)', next(file.chunks())))


def _table_format(first_line: str, schema: Schema) -> str | None:
    header = find_header([first_line], schema)
    if not header or len(header.names) < 2 or any(name.count("_") > 2 for name in header.names):
        return None  # a single word, or a sentence with commas
    return "tsv" if header.separator == "\t" else "csv"


def format_of(file: TextFile, settings: TextSettings) -> str:
    """A file with another suffix is plain text, unless it begins with a known record or header."""
    if settings.data_format or settings.verbatim:
        return settings.data_format or "text"
    if file.start().startswith(PARQUET_MAGIC):
        return "parquet"
    schema = Schema(settings)
    start = next(file.chunks()).lstrip()
    found = _SUFFIXES.get(PurePath(file.name.lower().removesuffix(".gz")).suffix)
    if found in ("json", "jsonl") or (found is None and _starts_with_record(file, schema)):
        # The content decides between the two, since each is often saved under the other's name.
        if looks_like_json_lines(file):
            return "jsonl"
        return "json" if re.match(r"\[|\{\s*\n", start) else found or "jsonl"
    return found or _table_format(start.partition("\n")[0], schema) or "text"


def records_of(file: TextFile, layout: str, schema: Schema) -> Iterator[tuple[str, Any]]:
    """Each record's place in the file, and its value or its `RecordError`."""
    if layout == "parquet":
        return parquet_records(file)
    if layout == "jsonl":
        return json_lines(file)
    return json_values(file, schema) if layout == "json" else table_records(file, schema)
