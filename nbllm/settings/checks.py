"""The options that say how a reply is written and checked."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from nbllm.settings.base import CHANGEABLE, FILE, Rule, Settings, compiled, count, option

#: A name, "regex:PATTERN", "FILE.py:FUNCTION", or such a function itself.
Check = str | Callable[..., Any]

CHECKS = ("exact", "contains", "number", "math", "json", "tools", "facts")


def function_of(check: str) -> tuple[str, str]:
    """The file and the function that it names. Both are empty if it names none."""
    found = None if check.startswith("regex:") else re.fullmatch(r"(.+\.py):(\w+)", check)
    return (found[1], found[2]) if found else ("", "")


def name_of(check: Check) -> str:
    return check if isinstance(check, str) else getattr(check, "__name__", "the function")


def file_of(check: Check | None) -> str | None:
    return (function_of(check)[0] or None) if isinstance(check, str) else None


def require_valid_pattern(setting: str, check: Check | None) -> None:
    if isinstance(check, str) and check.startswith("regex:"):
        compiled(setting, check.removeprefix("regex:"))


def _is_check(check: Any) -> bool:
    if not isinstance(check, str):
        return callable(check)
    return check in CHECKS or check.startswith("regex:") or bool(function_of(check)[1])


CHECK = Rule(f"{', '.join(CHECKS)}, regex:PATTERN or FILE.py:FUNCTION", _is_check)
checking_option = functools.partial(option, heading="Checking replies", sameness=CHANGEABLE)


@dataclass(frozen=True, kw_only=True)
class CheckSettings(Settings):
    check: Annotated[Check | None, CHECK, FILE] = checking_option(
        None,
        "--check CHECK",
        f"The test that a right reply must pass: {CHECK.text}.  [default: exact, or tools for calls]",
    )
    max_tokens: Annotated[int | None, count(most=2**20)] = checking_option(
        None,
        "-n --predict --n-predict",
        "Stop each reply after this many tokens.  [default: enough for the check and the expected replies]",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_valid_pattern("check", self.check)

    @property
    def check_file(self) -> str | None:
        return file_of(self.check)

    @property
    def checks_by_function(self) -> bool:
        return callable(self.check) or self.check_file is not None
