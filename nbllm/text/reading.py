"""Reads a text in chunks, so that neither its size nor the way an editor saved it changes its tokens."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from nbllm.errors import NbllmError

CHUNK_BYTES = 2**16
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


class BinaryFileError(NbllmError):
    pass


@dataclass
class TextFile:
    #: What the user called it, for messages.
    name: str
    path: Path
    #: For a file with no byte-order mark.
    encoding: str | None = None
    #: Keep a byte-order mark, carriage returns and the final newline.
    verbatim: bool = False
    #: How far into the stored bytes the last reading has come.
    position: int = 0

    @contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """The stored bytes, and the same unpacked."""
        try:
            with self.path.open("rb") as stored:
                is_packed = stored.peek(2).startswith(b"\x1f\x8b")
                yield stored, cast(IO[bytes], gzip.GzipFile(fileobj=stored)) if is_packed else stored
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise NbllmError(f"{self.name} is a truncated or damaged gzip file ({error}).") from None
        except OSError as error:
            raise NbllmError(f"Cannot read {self.name}: {error.strerror}.") from None

    def start(self) -> bytes:
        with self._opened() as (_, content):
            return content.read(4096)

    def content(self) -> bytes:
        with self._opened() as (_, content):
            return content.read()

    def find_encoding(self) -> str:
        """Refuses a model or an archive from its first bytes."""
        if self.verbatim:
            return self.encoding or "utf-8"
        start = self.start()
        if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
            return marked
        if self.encoding and len("aa".encode(self.encoding)) > 2:  # its text has zero bytes
            return self.encoding
        for order, high, low in (("le", start[1::2], start[::2]), ("be", start[::2], start[1::2])):
            if high.count(0) > max(2, len(high) / 4, 20 * low.count(0)) and not start.startswith(b"GGUF"):
                raise NbllmError(
                    f"{self.name} looks like UTF-16 with no byte-order mark. "
                    f"If it is, give --encoding utf-16-{order}."
                )
        if b"\0" in start or start.startswith(b"%PDF-") or len(_CONTROL.findall(start)) > 8 + len(start) / 50:
            raise BinaryFileError(
                f"{self.name} is a binary file. Give text, JSON, CSV or Parquet; "
                "text in UTF-16 or UTF-32 with no byte-order mark needs --encoding."
            )
        return self.encoding or "utf-8"

    def _decoded(self) -> Iterator[str]:
        encoding = self.find_encoding()
        decoder, line = codecs.getincrementaldecoder(encoding)(), 1
        with self._opened() as (stored, content):
            while True:
                raw, self.position = content.read(CHUNK_BYTES), stored.tell()
                try:
                    text = decoder.decode(raw, final=not raw)
                except UnicodeError as error:
                    line += raw.count(b"\n", 0, getattr(error, "start", 0))
                    raise NbllmError(
                        f"{self.name} is not valid {encoding.removesuffix('-sig').upper()} at line {line}. "
                        "Name its encoding, as in --encoding cp1252, or save it as UTF-8."
                    ) from None
                line += text.count("\n")
                yield text
                if not raw:
                    return

    def chunks(self, keep_final_newline: bool = True) -> Iterator[str]:
        """One final newline is dropped unless it is kept, as llama.cpp's -f drops it."""
        if self.verbatim:
            yield from self._decoded()
            return
        held, line_end = "", ""
        for chunk in self._decoded():
            text = held + chunk
            if not line_end and (first := re.search(r"\r?\n|\r(?=.)", text)):
                # A lone carriage return ends a line only in a file whose first line ends so.
                line_end = "\r" if first[0] == "\r" else "\r\n"
            end = len(text.removesuffix("\n").removesuffix("\r"))
            yield text[:end].replace("\r\n", "\n").replace(line_end or "\r\n", "\n")
            held = text[end:]
        held = held.replace(line_end or "\r", "\n")
        yield held if keep_final_newline else held.removesuffix("\n")

    def lines(self) -> Iterator[str]:
        """Each with its newline."""
        waiting, size, number = list[str](), 0, 1
        for chunk in self.chunks():
            *ends, rest = chunk.split("\n")
            for end in ends:
                yield "".join([*waiting, end, "\n"])
                waiting, size, number = [], 0, number + 1
            waiting.append(rest)
            if (size := size + len(rest)) > LONGEST_RECORD:
                raise too_long(f"{self.name}, line {number}")
        if size:
            yield "".join(waiting)


def too_long(origin: str) -> NbllmError:
    return NbllmError(f"{origin}: this record passes the limit of {LONGEST_RECORD:,} characters.")


def expand_escapes(text: str, name: str) -> str:
    raw = _ESCAPE.sub(lambda escape: escape[0].decode("unicode_escape").encode("latin-1"), text.encode())
    try:
        return raw.decode()
    except UnicodeError:
        raise NbllmError(f"{name}, with its escapes expanded, is not valid UTF-8.") from None
