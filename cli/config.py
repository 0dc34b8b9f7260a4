"""--config FILE.toml, whose keys are flags. They become words of the command line, so they mean the same."""

import difflib
import json
import os
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from nbllm.errors import NbllmError
from nbllm.printing import printable


def _read(path: str) -> dict[str, Any]:
    from nbllm.text.reading import TextFile  # not at the top, where NumPy would slow --help

    try:
        return tomllib.loads("".join(TextFile(path, Path(path)).chunks()))
    except (ValueError, RecursionError) as error:
        hint = " Put a Windows path in single quotes." * ("\\" in str(error) or "hex" in str(error))
        raise NbllmError(f"{path} is not valid TOML: {error}.{hint}") from None


def _words(flag: str, option: click.Option, value: Any) -> Iterator[str]:
    if option.is_flag:
        if not isinstance(value, bool):
            raise NbllmError("must be true or false")
        opposite = option.opts if flag in option.secondary_opts else option.secondary_opts
        yield from [flag] if value else opposite[:1]
        return
    if isinstance(value, dict):
        value = [f"{x}={y}" for x, y in value.items()] if option.multiple else json.dumps(value, default=str)
    if isinstance(value, list) and not option.multiple:
        raise NbllmError("takes one value, not a list")
    names_file = isinstance(option.type, click.Path) or (option.metavar or "").startswith("FILE")
    for each in value if isinstance(value, list) else [value]:
        if not isinstance(each, str | int | float) or isinstance(each, bool) or "\0" in str(each):
            raise NbllmError("must be a text or a number")
        # So it names the file that the same bytes would on the command line, whatever the locale.
        yield from (
            flag,
            os.fsdecode(str(each).encode()) if names_file else str(each),
        )


def _config_words(
    path: str, context: click.Context, options: Mapping[str, click.Option], given: Collection[click.Option]
) -> Iterator[str]:
    entries = _read(path)
    chosen = dict[click.Option, list[str]]()
    commands = getattr(context.find_root().command, "commands", ())
    sections = {name: entries.pop(name) for name in commands if isinstance(entries.get(name), dict)}
    flags = {flag.lstrip("-"): flag for flag in options if flag not in ("--config", "--help", "-h")}
    for table in (entries, sections.get(context.command.name, {})):
        seen: dict[click.Option, str] = {}
        for key, value in table.items():
            if (flag := flags.get(key.lstrip("-").replace("_", "-"))) is None:
                hint = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(key, flags, 1))
                raise NbllmError(
                    f"{path} has the key {key}, and {context.command.name} has no such flag.{hint}"
                )
            if seen.setdefault(options[flag], key) != key:
                raise NbllmError(f"{path} has both {seen[options[flag]]} and {key}, which are the same flag.")
            try:
                chosen[options[flag]] = list(_words(flag, options[flag], value))
            except NbllmError as error:
                raise NbllmError(f"{key} in {path} {error}.") from None
    return (word for option, words in chosen.items() if option not in given for word in words)


def config_words(
    path: str, context: click.Context, options: Mapping[str, click.Option], given: Collection[click.Option]
) -> list[str]:
    """A table named after the command overrides the keys at the top, and the flags that were `given` both."""
    try:
        return list(_config_words(path, context, options, given))
    except NbllmError as error:
        raise click.UsageError(printable(str(error)), context) from None
