"""The ranges that options have."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from nbllm.errors import SettingError


@dataclass(frozen=True)
class Rule:
    #: It completes "must be …".
    text: str
    holds: Callable[[Any], bool]
    choices: Collection[str] = ()


def count(least: int = 1, most: int | None = None) -> Rule:
    def holds(value: Any) -> bool:
        return value is None or (hasattr(value, "__index__") and least <= value <= (most or value))

    return Rule(f"a whole number from {least} " + (f"to {most}" if most else "up"), holds)


def one_of(choices: Collection[str]) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices, choices)


def compiled(setting: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise SettingError(setting, f"has the invalid pattern {pattern!r}: {error}") from None


SHARE = Rule("between 0 and 1", lambda value: 0 <= value <= 1)
Count: TypeAlias = Annotated[int | None, count()]
