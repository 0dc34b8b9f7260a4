"""Text from files and models is shown, and never acts on the terminal or the page that shows it."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

#: Control codes but tab and newline, what reorders the text around it, and halves of surrogate pairs.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes a text for one line of a message, where even an invisible space should show."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def inert(text: str) -> str:
    """Escapes running text, which keeps its lines, and the joiners and spaces of its script."""
    return _ACTIVE.sub(lambda match: printable(match[0]), text)


def shell_words(words: Sequence[str]) -> str:
    """Quoted so that they can be pasted into this system's shell. Windows's knows no single quotes."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
