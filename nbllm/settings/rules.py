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
Count: TypeAlias = Annotated[int | None, count()]
