"""Spells a job's settings as the command that repeats it."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbllm.printing import shell_words
from nbllm.settings import PathLike
from nbllm.settings.base import Settings, options_of


def _word(value: Any) -> str:
    """What exists only in Python is left for the reader to fill in."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, int | float):
        return str(value)
    return "FILE.py:FUNCTION" if callable(value) else "FILE"


def _values(name: str, value: Any, repeats: bool) -> list[str]:
    if name == "fields":
        return [f"{field}={given}" for field, given in value.items()]
    if isinstance(value, Mapping) and not repeats:
        return [json.dumps(dict(value), default=str)]
    if name == "devices":
        return [",".join(value) or "none"]
    if name == "reward":
        return [f"{_word(x[0])}:{x[1]}" if isinstance(x, tuple | list) else _word(x) for x in value]
    if name == "mix":
        return [f"{_word(source)}:{share}" for source, share in value]
    is_list = repeats and isinstance(value, list | tuple) and not isinstance(value[0], Mapping | list)
    return list(map(_word, value)) if is_list else [_word(value)]


def _adapter_flags(adapters: Any) -> Iterator[str]:
    for each in [adapters] if isinstance(adapters, str | os.PathLike) else adapters:
        if isinstance(each, tuple):
            yield from ("--lora-scaled", f"{_word(each[0])}:{each[1]}")
        else:
            yield from ("--lora", _word(each))


def _flags(settings: Settings) -> Iterator[str]:
    defaults = type(settings)()
    for name, declared in options_of(type(settings)).items():
        value = getattr(settings, name)
        is_plain = value is None or isinstance(value, str | int | float | list | tuple | Mapping)
        if is_plain and (value == getattr(defaults, name) or value in ([], ())) and name != "devices":
            continue
        if name == "lora" and not declared.flags:
            yield from _adapter_flags(value)
        elif declared.flags and isinstance(value, bool):
            switches = next((flag for flag in declared.flags if "/" in flag), declared.flags[0]).split("/")
            yield switches[0 if value else -1]
        elif declared.flags and value is not None:
            for word in _values(name, value, declared.repeats):
                yield from (declared.flags[0], word)


def command_line(
    command: str, model: object, sources: Sequence[Any], settings: Settings, output: PathLike | None = None
) -> str:
    data_flag = "-bf" if getattr(settings, "verbatim", False) else "-f"
    words = ["nbllm", command, "-m", _word(model), *(x for each in sources for x in (data_flag, _word(each)))]
    return shell_words([*words, *(("-o", _word(output)) if output else ()), *_flags(settings)])
