"""How an option is declared. Its default, range, flag and part in a run's identity all stand in its field.

A checkpoint knows an option by the name of its field.

The field's annotation may carry a `Rule`, a `Sameness`, and a function that makes the value from the flag's
text, or from all its texts if it repeats. Its value is a call of `option`, with the default, flags and help.
"""

import enum
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, BinaryIO, TextIO, get_args, get_origin

from nbllm.errors import SettingError

# The ranges that options have.


@dataclass(frozen=True)
class Rule:
    #: It completes "must be …".
    text: str
    holds: Callable[[Any], bool]
    choices: Collection[str] = ()


#: More than any job can use, and little enough for 64-bit integers.
MOST = 10**12


def count(least: int = 1, most: int = MOST) -> Rule:
    def holds(value: Any) -> bool:
        return value is None or (hasattr(value, "__index__") and least <= value <= most)

    return Rule(f"a whole number from {least:,} to {most:,}", holds)


def one_of(choices: Collection[str]) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices, choices)


def compiled(setting: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise SettingError(setting, f"has the invalid pattern {pattern!r}: {error}") from None


SEED = Rule("a whole number from 0 to 2^256", count(0, 2**256).holds)
SHARE = Rule("between 0 and 1", lambda value: 0 <= value <= 1)
Count = Annotated[int | None, count()]


PathLike = str | os.PathLike[str]
#: The path of a file or a folder, or an open stream such as `io.StringIO`.
TextSource = PathLike | TextIO | BinaryIO
#: A list of dicts, a `datasets.Dataset`, a generator and so on. A record may also be a list of messages.
Records = Iterable[Mapping[str, Any] | list[Any]]
DataSource = TextSource | Records | Sequence[TextSource | Records]
#: A LoRA adapter's path, or a list whose entries are paths or (path, strength) pairs. Their effects add up.
Adapters = PathLike | Sequence[PathLike | tuple[PathLike, float]]


class Sameness(enum.Enum):
    """Where an option must have the same value."""

    #: In a resumed run, and on every rank.
    FIXED = enum.auto()
    #: On every rank. If it changes the tokens or the tensors that train, a resumed run notices by those.
    CHANGEABLE = enum.auto()
    #: Nowhere, but every rank or none must give it. The contents of input files are compared apart.
    FILE = enum.auto()
    #: Nowhere.
    PER_MACHINE = enum.auto()


FIXED, CHANGEABLE, FILE, PER_MACHINE = Sameness
File = Annotated[PathLike | None, FILE]


@dataclass(frozen=True)
class Option:
    #: Its flags, if it has any, and perhaps a word for their value, which ends in ... if they may repeat.
    usage: str = ""
    help: str = ""
    #: Its section of the help, or None to leave it out.
    heading: str | None = "General"
    sameness: Sameness = FIXED
    #: The one optimizer that it applies to, or the one that it does not.
    only_for: str | None = None
    not_for: str | None = None
    #: These come from the annotation.
    kind: Any = None
    rule: Rule | None = None
    parse: Callable[[Any], Any] | None = None

    @property
    def flags(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def repeats(self) -> bool:
        return self.usage.endswith("...")

    def applies_to(self, optimizer: str) -> bool:
        return self.only_for in (None, optimizer) and self.not_for != optimizer


def option(default: Any, usage: str = "", help: str = "", **details: Any) -> Any:
    metadata = {Option: Option(usage, help, **details)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def _annotated(declared: Option, annotation: Any) -> Option:
    kind, *marks = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    details = {{Rule: "rule", Sameness: "sameness"}.get(type(mark), "parse"): mark for mark in marks}
    return replace(declared, kind=kind, **details)


def options_of(settings: type) -> Mapping[str, Option]:
    """Gives a settings class's options by name. A field that a user's subclass adds is none of them."""
    return {x.name: _annotated(x.metadata[Option], x.type) for x in fields(settings) if Option in x.metadata}


def _is_given(value: object) -> bool:
    """A table of records may refuse to be a truth value."""
    return bool(value) if isinstance(value, Sequence | Mapping) else value is not None


@dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        for name, declared in options_of(type(self)).items():
            value = getattr(self, name)
            default = getattr(type(self), name, {})
            if declared.repeats and default == () and isinstance(value, str | os.PathLike):
                object.__setattr__(self, name, (value,))  # one value, not a list of letters
            if declared.rule and value is not default:
                self._require(name, declared.rule)

    def _require(self, name: str, rule: Rule) -> None:
        if not rule.holds(value := getattr(self, name)):
            raise SettingError(name, f"must be {rule.text}, not {value!r}")

    def shared(self) -> dict[str, object]:
        """What the ranks of a job must agree on."""
        values: dict[str, object] = {}
        for name, declared in options_of(type(self)).items():
            if declared.sameness is not PER_MACHINE:
                value = getattr(self, name)
                values[name] = _is_given(value) if declared.sameness is FILE else value
        return values
