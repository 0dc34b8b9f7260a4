"""Reads a record's fields and values. A value that is not text becomes text only here, and with a notice."""

import ast
import functools
import json
import logging
import math
import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nbllm.datasets.notices import Note, Notice, RecordError, reinterpreted

MOST_NAMES_LISTED = 12
DEEPEST_VALUE = 1000
_TEXT_PARTS = ("text", "input_text", "output_text")
_THINKING_PARTS = ("thinking", "reasoning")
_OTHER_PARTS = (
    "image",
    "image_url",
    "input_image",
    "audio",
    "input_audio",
    "video",
    "tool_use",
    "tool_result",
)
_NAN = reinterpreted("has NaN for a value, which is read as an empty cell")
_PADDING = reinterpreted("has null entries in an object, which are taken for Arrow's padding and dropped")


@functools.lru_cache(maxsize=1024)
def plain_name(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip("\ufeff").strip().lower())


def is_empty(value: Any) -> bool:
    if value is None:
        return True
    if isinstance(value, str):
        return not value.strip()
    return value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def quoted(names: list[str]) -> str:
    more = len(names) - MOST_NAMES_LISTED
    listed = ", ".join(repr(name[:60]) for name in names[:MOST_NAMES_LISTED])
    return f"{listed} and {more:,} more" if more > 0 else listed


def unused_fields(names: list[str], owner: str = "") -> Notice:
    noun = "the unused field" if len(names) == 1 else "the unused fields"
    return Notice(f"has {noun} {quoted(names)}{owner}")


class Fields:
    """An object's fields by their plain names. Whatever is not taken from it is named in a notice."""

    def __init__(self, given: Mapping[Any, Any], note: Note) -> None:
        self._note = note
        self._values: dict[str, Any] = {}
        self._spellings: dict[str, str] = {}
        for key, value in given.items():
            name = plain_name(key)
            if name in self._values and not is_empty(self._values[name]):
                note(unused_fields([self._spellings[name]], ", as another has the same name"))
            self._values[name] = value
            self._spellings[name] = str(key)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    @property
    def names(self) -> list[str]:
        return list(self._values)

    def peek(self, name: str | None) -> Any:
        return self._values.get(name) if name else None

    def take(self, *names: str) -> Any:
        """Removes and returns the first value under one of these names that is not empty."""
        value = None
        for name in names:
            if name in self._values and is_empty(value):
                value = self._values.pop(name)
        if isinstance(value, float) and math.isnan(value):
            self._note(_NAN)
            return None
        return value

    def take_rest(self) -> dict[str, Any]:
        rest = {name: value for name, value in self._values.items() if value is not None}
        self._values = {}
        return rest

    def unused(self) -> list[str]:
        return [self._spellings[name] for name, value in self._values.items() if not is_empty(value)]

    def finish(self, owner: str = "") -> None:
        if names := self.unused():
            self._note(unused_fields(names, owner)._replace(is_about_unused_fields=not owner))


def shallow_json(text: str) -> Any:
    """Parses JSON, and refuses a value too deep to write out again, which the parser may accept."""
    value = json.loads(text)
    if len(text) <= 2 * DEEPEST_VALUE or text.count("[") + text.count("{") <= DEEPEST_VALUE:
        return value
    level = [value]
    for _ in range(DEEPEST_VALUE + 1):
        containers = [each for each in level if isinstance(each, list | dict)]
        if not containers:
            return value
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise RecursionError


def parsed(value: Any) -> Any:
    """Parses a cell that holds a list as JSON, or as pandas writes it. NumPy leaves out the commas."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return shallow_json(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(re.sub(r"(?<=[}\]])\n +(?=[{\[])", ",", value))
    return value


def as_list(value: Any, field: str) -> list[Any]:
    value = [] if is_empty(value) else parsed(value)
    if not isinstance(value, list):
        raise RecordError(f"{field} should be a list, and is {reprlib.repr(value)}")
    return value


def as_flag(value: Any) -> bool | None:
    """Reads true or false, and returns None for any other value."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def _is_part(item: Any) -> bool:
    """An entity such as {"text": "Elm", "label": "TOWN"} is a value, and no part of a message."""
    if not isinstance(item, dict):
        return False
    return item.get("type") in (*_TEXT_PARTS, *_THINKING_PARTS, *_OTHER_PARTS) or list(item) == ["text"]


def _joined_parts(parts: list[Any], field: str, note: Note) -> tuple[str, str]:
    texts = list[str]()
    thoughts = list[str]()
    for part in parts:
        fields = Fields(part if isinstance(part, dict) else {"text": part}, note)
        kind = fields.take("type") or "text"
        value = fields.take("text", *_THINKING_PARTS)
        if kind not in (*_TEXT_PARTS, *_THINKING_PARTS) or not isinstance(value, str):
            raise RecordError(f"{field} has a part that is not text: {reprlib.repr(part)}")
        if kind in _TEXT_PARTS:
            texts.append(value)
        else:
            thoughts.append(value)
        fields.finish(" in a part of a message")
    return "".join(texts), "".join(thoughts)


def _as_json(value: Any, field: str, note: Note) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise RecordError(f"{field} should be text, and is {reprlib.repr(value)}") from None
    subject = "a message" if field.startswith("message") else repr(field)
    if isinstance(value, int | float):
        finding = f"has a number or a truth value for {subject}, which is written as in JSON"
        note(Notice(finding, logging.INFO))
    elif isinstance(value, list) and all(isinstance(item, str) for item in value):
        advice = "To train on alternative answers, give each a record of its own"
        note(reinterpreted(f"has a list for {subject}, which is written as JSON. {advice}", logging.WARNING))
    else:
        finding = f"has a list or an object for {subject}, which is written as JSON"
        note(reinterpreted(finding, logging.WARNING))
    return text


def text_and_reasoning(value: Any, field: str, note: Note) -> tuple[str, str]:
    if isinstance(value, str):
        return value, ""
    if value is None or (value == [] and field.startswith("message")):
        return "", ""
    if isinstance(value, list) and any(map(_is_part, value)):
        return _joined_parts(value, field, note)
    return _as_json(value, field, note), ""


def as_text(value: Any, field: str, note: Note) -> str:
    text, reasoning = text_and_reasoning(value, field, note)
    if reasoning:
        raise RecordError(f"{field} has a thinking part, which only a reply can have")
    return text


def without_padding(row: Mapping[str, Any], note: Note) -> dict[str, Any]:
    """Drops the nulls with which Arrow gives every object in a column the keys of all the others."""
    is_padded = False

    def cleaned(value: Any) -> Any:
        nonlocal is_padded
        if isinstance(value, list):
            return list(map(cleaned, value))
        if not isinstance(value, dict):
            return value
        if "role" in value or "from" in value:  # in a turn, null already means that there is none
            return {key: cleaned(each) for key, each in value.items()}
        is_padded |= None in value.values()
        return {key: cleaned(each) for key, each in value.items() if each is not None}

    result = {key: cleaned(value) for key, value in row.items()}
    if is_padded:
        note(_PADDING)
    return result
