"""A message names the command's flags. A Python program that meets one is told the settings for them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from nbllm.errors import NbllmError
from nbllm.settings.base import Settings, options_of

_ARGUMENTS = {"-m": "the argument model", "-f": "the argument text", "-o": "the argument output"}


def _spellings(settings: type[Settings]) -> Iterator[tuple[str, str]]:
    """Yields each flag of a class and its subclasses, with its setting."""
    for name, declared in options_of(settings).items():
        for flags in declared.flags:
            flag, _, negated = flags.partition("/")
            yield flag, f"the setting {name}"
            yield negated, f"the setting {name}=False"
    for subclass in settings.__subclasses__():
        yield from _spellings(subclass)


@contextmanager
def naming_settings() -> Iterator[None]:
    try:
        yield
    except NbllmError as error:
        known = _ARGUMENTS | dict(_spellings(Settings))
        prose = re.sub(r"`?nbllm \w+ -[^`]*`?", "", str(error))  # a whole command is for a shell
        flags = dict.fromkeys(re.findall(r"(?<!\S)--?[a-z][a-z-]*", prose))
        names = ", and ".join(f"{flag} is {known[flag]}" for flag in flags if flag in known)
        if names and not hasattr(error, "__notes__"):
            error.add_note(f"In Python, {names}.")
        raise
