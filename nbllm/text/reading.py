"""Reads a text in chunks, so that neither its size nor the way an editor saved it changes its tokens."""

import codecs
import importlib
import re
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO

from nbllm.errors import NbllmError

CHUNK_SIZE = 2**16
#: The most characters in a record, or in a stretch of text with no break between words.
LONGEST_RECORD = 2**24

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_ESCAPE = re.compile(rb"""\\(?:[nrt'"\\]|x[0-9a-fA-F]{2})""")
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x19\x1c-\x1f]")


#: Each compression's name, with the bytes that its files begin with and the module that opens them.
#: A module is imported only for such a file, as Python may have been built without it.
COMPRESSIONS = {
    "gzip": (rb"\x1f\x8b", "gzip"),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", "bz2"),
    "xz": (rb"\xfd7zXZ\x00", "lzma"),
    "Zstandard": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", "compression.zstd"),
}


def compression_of(start: bytes) -> str | None:
    return next((name for name, (magic, _) in COMPRESSIONS.items() if re.match(magic, start)), None)


def uncompressed_name(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz|zstd?)$", "", name)


class BinaryFileError(NbllmError):
    pass


@dataclass
class TextFile:
    #: The name that the user gave, for messages.
    name: str
    path: Path
    #: The encoding to use if the file has no byte-order mark.
    encoding: str | None = None
    #: Keep a byte-order mark, carriage returns and the final newline.
    verbatim: bool = False
    #: How far into the stored bytes the last reading has come.
    position: int = 0

    @contextmanager
    def _opened(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """Opens the file as two streams: its stored bytes, and those bytes decompressed."""
        kind = None
        own_errors = []
        try:
            with self.path.open("rb") as stored:
                kind = compression_of(stored.peek(16))
                if kind is None:
                    yield stored, stored
                    return
                module = importlib.import_module(COMPRESSIONS[kind][1])
                own_errors = [getattr(module, x) for x in ("LZMAError", "ZstdError") if hasattr(module, x)]
                yield stored, module.open(stored)
        except (OSError, EOFError, zlib.error, *own_errors) as error:
            if isinstance(error, OSError) and error.strerror:
                raise NbllmError(f"Cannot read {self.name}: {error.strerror}.") from None
            raise NbllmError(f"{self.name} is a truncated or damaged {kind} file ({error}).") from None

    def content(self, size: int = -1) -> bytes:
        with self._opened() as (_, content):
            return content.read(size)

    def start(self) -> bytes:
        return self.content(4096)

    def codec(self) -> str:
        start = b"" if self.verbatim else self.start()
        marked = (name for mark, name in _MARKS.items() if start.startswith(mark))
        return next(marked, self.encoding or "utf-8")

    def require_text(self) -> None:
        """Refuses a model or an archive from its first bytes."""
        if self.verbatim or len("aa".encode(self.codec())) > 2:  # text in UTF-16 has zero bytes too
            return
        start = self.start()
        has_many_controls = len(_CONTROL.findall(start)) > 8 + len(start) / 50
        if b"\0" in start or start.startswith(b"%PDF-") or has_many_controls:
            raise BinaryFileError(
                f"{self.name} is a binary file, or UTF-16 with no byte-order mark. Give text, JSON, CSV or "
                "Parquet, or name its encoding: --encoding utf-16-le, utf-16-be, utf-32-le or utf-32-be."
            )

    def _decoded(self, size: int, by_line: bool) -> Iterator[str]:
        """Decodes at most `size` characters at a time, with their line ends unchanged."""
        self.require_text()
        codec = self.codec()
        number = 1
        try:
            with self._opened() as (stored, content), TextIOWrapper(content, codec, newline="\n") as text:
                read = text.readline if by_line else text.read
                while piece := read(size):
                    self.position = stored.tell()
                    number += piece.count("\n")
                    yield piece
        except UnicodeError as error:
            if not by_line:  # only reading by lines shows where the error is
                deque(self._decoded(size, by_line=True), maxlen=0)
            if isinstance(error, UnicodeDecodeError):
                number += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
            raise NbllmError(
                f"{self.name} is not valid {codec.removesuffix('-sig').upper()} at line {number}. "
                "Name its encoding, as in --encoding cp1252, or save it as UTF-8. "
                f"Among other files, name it too: --encoding {self.name}=cp1252."
            ) from None

    def _with_unix_line_ends(self, text: str) -> str:
        """Replaces CRLF twice, as text that was converted for Windows twice has two carriage returns."""
        return text if self.verbatim else text.replace("\r\n", "\n").replace("\r\n", "\n")

    def chunks(self, keep_final_newline: bool = True) -> Iterator[str]:
        """Yields the text in chunks. llama.cpp's -f drops one final newline, and so can this."""
        held = ""
        for chunk in self._decoded(CHUNK_SIZE, by_line=False):
            text = held + chunk
            end = len(text.removesuffix("\n").removesuffix("\r").removesuffix("\r"))
            yield self._with_unix_line_ends(text[:end])
            held = text[end:]
        held = self._with_unix_line_ends(held)
        yield held if keep_final_newline or self.verbatim else held.removesuffix("\n")

    def lines(self) -> Iterator[str]:
        """Yields the lines, each with its newline."""
        for number, line in enumerate(self._decoded(2 * LONGEST_RECORD, by_line=True), 1):
            if number == 1 and not self.verbatim and "\r" in line.rstrip("\r\n"):
                raise NbllmError(
                    f"{self.name} ends its lines with a carriage return alone, as old Macs did. "
                    "Save it with Unix or Windows line ends: in Excel, as CSV UTF-8."
                )
            if len(line) > LONGEST_RECORD + len("\r\n"):
                raise too_long(f"{self.name}, line {number}")
            yield self._with_unix_line_ends(line)


def too_long(origin: str) -> NbllmError:
    return NbllmError(f"{origin}: this record passes the limit of {LONGEST_RECORD:,} characters.")


def expand_escapes(text: str, name: str) -> str:
    raw = _ESCAPE.sub(lambda escape: escape[0].decode("unicode_escape").encode("latin-1"), text.encode())
    try:
        return raw.decode()
    except UnicodeError:
        raise NbllmError(f"{name}, with its escapes expanded, is not valid UTF-8.") from None
