"""Reads a text so that the way an editor saved it does not change its tokens."""

import codecs
import os
import re
from pathlib import Path

from nbllm.errors import NbllmError
from nbllm.settings import TextSettings, TextSource

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_ESCAPE = re.compile(rb"""\\(?:[nrt'"\\]|x[0-9a-fA-F]{2})""")


def source_name(source: TextSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "The text"


def _decode(raw: bytes, encoding: str, name: str) -> str:
    try:
        return raw.decode(encoding)
    except UnicodeError as error:
        line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
        kind = encoding.removesuffix("-sig").upper()
        raise NbllmError(
            f"{name} is not valid {kind} at line {line}. If it is text, save it as UTF-8."
        ) from None


def _read_file(path: Path, verbatim: bool) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(4096)  # enough to refuse a model or an archive without reading all of it
            marked = (encoding for mark, encoding in _MARKS.items() if start.startswith(mark))
            encoding = "utf-8" if verbatim else next(marked, "utf-8")
            if b"\0" in start and encoding.startswith("utf-8") and not verbatim:
                raise NbllmError(
                    f"{path} is a binary file, or UTF-16 with no byte-order mark. Give UTF-8 text."
                )
            return _decode(start + file.read(), encoding, str(path))
    except OSError as error:
        raise NbllmError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(source: TextSource, settings: TextSettings, keep_final_newline: bool = False) -> str:
    """One final newline is dropped from a file unless it is kept, as llama.cpp's -f drops it."""
    if isinstance(source, str | os.PathLike):
        text = _read_file(Path(source), settings.verbatim)
        if not settings.verbatim:
            # A lone carriage return ends a line only in a file that has no other line ends.
            text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
            text = text if keep_final_newline else text.removesuffix("\n")
    else:  # a command-line argument can hold bytes that are not text
        text = _decode(source.read().encode(errors="surrogatepass"), "utf-8", source_name(source))
    if settings.escape:
        raw = _ESCAPE.sub(lambda escape: escape[0].decode("unicode_escape").encode("latin-1"), text.encode())
        text = _decode(raw, "utf-8", f"{source_name(source)}, with its escapes expanded,")
    return text
