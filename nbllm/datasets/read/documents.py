"""Extracts the text of PDF, DOCX and HTML documents, with the libraries of the `documents` extra."""

import functools
import importlib.util
import logging
import re
import zipfile
from collections.abc import Callable, Iterator
from html import escape, unescape
from pathlib import Path

from nbllm.datasets.notices import Note, Notice, reinterpreted
from nbllm.datasets.read.files import DataFile, suffix_of
from nbllm.errors import NbllmError
from nbllm.formats.output import writing
from nbllm.settings import TextSettings
from nbllm.text.reading import BinaryFileError
from nbllm.units import format_bytes

#: The most bytes of unpacked markup in a document. The libraries hold all of it as a tree.
LARGEST_MARKUP = 2**26
_INSTALL = "pip install '.[documents]'"
_LIBRARIES = {"PDF": ("pypdf",), "DOCX": ("mammoth", "inscriptis"), "HTML": ("inscriptis", "w3lib")}
_EXTRACTED = reinterpreted("is a document, of which the text is read", logging.DEBUG, "file")
_IMAGES = Notice("has images, which are left out", logging.INFO, subject="file")
_MARGINS = Notice("has page headers, footers or comments, which are left out", logging.INFO, subject="file")
_POWERS = Notice("has raised or lowered text, which is marked with ^ or _", logging.DEBUG, 3, "file")
_RAISED_OR_LOWERED = re.compile(
    r"(?is)(?P<digit>\d)?<(?P<tag>su[pb])(?:\s[^<>]*)?>(?P<text>(?:(?!<su[pb]).){0,400}?)</(?P=tag)\s*>"
)
_BLANK_PAGE = Notice("has no text, as a scan has none, and is left out", subject="page")


def _kind_of(file: DataFile, settings: TextSettings) -> str | None:
    start = file.start()
    if settings.verbatim or settings.data_format not in (None, "text"):
        return None
    if start.startswith(b"%PDF-"):
        return "PDF"
    if start.startswith(b"PK\x03\x04") and zipfile.is_zipfile(file.path):
        with zipfile.ZipFile(file.path) as archive:
            return "DOCX" if any(name.startswith("word/") for name in archive.namelist()) else None
    suffix = suffix_of(file.name)
    if suffix:
        is_html = suffix in (".html", ".htm", ".xhtml")
    else:
        is_html = bool(re.match(rb"(?i)\s*<!doctype html", start))
    return "HTML" if is_html and settings.data_format is None else None


def _require_size(file: DataFile, size: int) -> None:
    if size > LARGEST_MARKUP:
        raise NbllmError(f"{file.name} has more than {format_bytes(LARGEST_MARKUP)} of markup. Split it up.")


def _with_plain_powers(html: str, note: Note) -> str:
    """Marks raised and lowered text, which would otherwise join the number before it."""

    def spelt(found: re.Match[str]) -> str:
        text = unescape(re.sub(r"<[^<>]*>", "", found["text"])).strip()
        is_raised = found["tag"].lower() == "sup"
        is_ordinal = re.fullmatch(r"st|nd|rd|th|[eè]r?e?|[eè]me|TM|MD", text)
        is_clear = is_ordinal or not re.match(r"[-−+]?\w", text) or not (is_raised or found["digit"])
        if is_clear:
            return found[0]
        note(_POWERS)
        grouped = text if re.fullmatch(r"[-−+]?(\d+([.,]\d+)?|\w)", text) else f"({text})"
        return f"{found['digit'] or ''}{'^' if is_raised else '_'}{escape(grouped)}"

    return _RAISED_OR_LOWERED.sub(spelt, html)


def _html_text(html: str, note: Note) -> str:
    from inscriptis import get_text
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.model.config import ParserConfig

    if re.search(r"(?i)<img\b", html):
        note(_IMAGES)
    return str(get_text(_with_plain_powers(html, note), ParserConfig(css=CSS_PROFILES["strict"]))).strip()


def _html(file: DataFile, note: Note) -> Iterator[str]:
    from w3lib.encoding import html_body_declared_encoding

    content = file.content(LARGEST_MARKUP + 1)
    _require_size(file, len(content))
    try:
        content.decode()
    except UnicodeError:  # a page that is saved again as UTF-8 keeps its old declaration
        file.encoding = file.encoding or html_body_declared_encoding(content)
    yield _html_text("".join(file.chunks()), note)


def _docx(file: DataFile, note: Note) -> Iterator[str]:
    """Converts a DOCX file by way of HTML, which keeps its lists, tables and footnotes."""
    import mammoth

    with zipfile.ZipFile(file.path) as archive:
        parts = [each for each in archive.infolist() if each.filename.endswith((".xml", ".rels"))]
        _require_size(file, sum(each.file_size for each in parts))
    if any(re.match(r"word/(header|footer|comments)", each.filename) for each in parts):
        note(_MARGINS)
    with file.path.open("rb") as stream:
        html = mammoth.convert_to_html(stream, convert_image=mammoth.images.img_element(lambda _: {})).value
    yield _html_text(html, note)


def _with_tabs(text: str, laid_out: str) -> str:
    """Puts tabs where the page has wide gaps in a line, unless those only part columns of running text."""
    for line in laid_out.splitlines():
        cells = re.split(r" {3,}", line.strip())
        if len(cells) > 1:
            row = "\t".join(" ".join(cell.split()) for cell in cells)
            found = re.search(r"\s*".join(map(re.escape, line.split())), text)
            text = text[: found.start()] + row + text[found.end() :] if found else text
    return text


def _pdf(file: DataFile, note: Note, marks_columns: bool) -> Iterator[str]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it warns of every blemish that it repairs
    with file.path.open("rb") as stream:
        for page in pypdf.PdfReader(stream).pages:
            if text := page.extract_text().strip():
                yield _with_tabs(text, page.extract_text(extraction_mode="layout")) if marks_columns else text
            else:
                note(_BLANK_PAGE)


def as_text(file: DataFile, settings: TextSettings, new_path: Callable[[], Path]) -> DataFile:
    """Writes a document's text to a new file and returns that. Any other file is returned as it is."""
    try:
        kind = _kind_of(file, settings)
    except zipfile.BadZipFile:
        return file
    if kind is None:
        return file
    if not all(map(importlib.util.find_spec, _LIBRARIES[kind])):
        if kind != "HTML":
            raise BinaryFileError(f"{file.name} is a {kind} document, which needs the extra: {_INSTALL}.")
        file.refusal = (
            f"{file.name} is an HTML document, which needs the extra: {_INSTALL}. "
            "To read it with its markup, give --data-format text."
        )
        return file
    target = new_path()
    text = DataFile(file.name, target, layout="text", kind=f"{kind} document", notices=[_EXTRACTED])
    with writing(target), target.open("w", encoding="utf-8", errors="replace", newline="\n") as stream:
        for number, part in enumerate(_parts(file, kind, text.notices.append, settings)):
            stream.write("\n\n" + part if number else part)
    if not target.stat().st_size:
        advice = " A scan needs OCR first." if kind == "PDF" else ""
        raise BinaryFileError(f"{file.name} holds no text.{advice}")
    return text


def _parts(file: DataFile, kind: str, note: Note, settings: TextSettings) -> Iterator[str]:
    pdf = functools.partial(_pdf, marks_columns=settings.marks_columns)
    extract: Callable[[DataFile, Note], Iterator[str]] = {"DOCX": _docx, "HTML": _html}.get(kind, pdf)
    try:
        for part in extract(file, note):
            yield re.sub(r"[\x00-\x08\x0e-\x1f]", "\ufffd", part)  # glyphs that a font maps to no letter
    except NbllmError:
        raise
    except Exception as error:  # each library has many errors for a damaged file
        cause = f"{type(error).__name__}: {error!s:.200}"
        raise NbllmError(f"{file.name} is a damaged or encrypted {kind} document ({cause}).") from None
