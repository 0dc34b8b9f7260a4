"""Splits documents into short passages that keep their titles, so that each makes sense alone."""

import itertools
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from nbllm.datasets.notices import RecordError, Tally
from nbllm.datasets.read.files import DataFile, name_of
from nbllm.datasets.read.layouts import format_of, records_of
from nbllm.errors import NbllmError
from nbllm.settings import TextSettings

#: A longer text would take weeks on a CPU.
MOST_CHARACTERS = 2_000_000
PASSAGE_CHARACTERS = 600
LONGEST_SENTENCE = 400
LONGEST_TITLE = 70
#: A table has a header, and at least two rows.
FEWEST_ROWS = 3
_HEADING = re.compile(r"(#{1,6})\s+(.+?)[\s#]*")
_RULE = re.compile(r"[-=_*|:+\s]{3,}")
_ITEM = re.compile(r"(?:[-*+•]|\d{1,3}[.)])\s+")
_ENDED = re.compile(r"""[.!?:;,。！？]["'”’)]*$""")
_SENTENCE_END = re.compile(r"""[.!?]["'”’)]*\s+|[。！？।]\s*""")
_ABBREVIATED = re.compile(r"(?:^|[\s.(])(?:[^\W\d]|Mr|Mrs|Ms|Dr|Prof|St|No|Fig|vs|approx)\.\s+$")


@dataclass(frozen=True)
class Passage:
    #: The document's title, and the heading above the passage.
    title: str
    sentences: tuple[str, ...]

    @property
    def text(self) -> str:
        return f"{self.title}\n{' '.join(self.sentences)}"


def sentences_of(paragraph: str) -> Iterator[str]:
    start = 0
    for found in _SENTENCE_END.finditer(paragraph):
        stop = found.end()
        is_abbreviation = _ABBREVIATED.search(paragraph[max(0, found.start() - 8) : stop])
        if not (is_abbreviation or paragraph[stop : stop + 1].islower()):
            yield from textwrap.wrap(paragraph[start:stop], LONGEST_SENTENCE)
            start = stop
    yield from textwrap.wrap(paragraph[start:], LONGEST_SENTENCE)


def _cells(line: str) -> list[str]:
    """Two spaces after a sentence are no gap between columns."""
    if line.count("|") > 1:
        return [cell.strip() for cell in line.removeprefix("|").removesuffix("|").split("|")]
    return re.split(r"\t|(?<![.!?\s]) {2,}", line)


def _table_sentences(rows: Sequence[list[str]]) -> Iterator[str]:
    """Each cell becomes a sentence that names its row and its column."""
    (first_column, *columns), *body = rows
    for name, *cells in body:
        for column, cell in zip(columns, cells, strict=True):
            if cell:
                sentence = f"{first_column} {name}, {column}: {cell.rstrip('.')}."
                yield from textwrap.wrap(" ".join(sentence.split()), LONGEST_SENTENCE)


def _is_heading(line: str, previous: str, following: str, width: int) -> bool:
    """Tells an unmarked heading from a line of a paragraph that was wrapped at `width`."""
    is_short = len(line) <= min(LONGEST_TITLE, 0.7 * width) and not (_ENDED.search(line) or _ITEM.match(line))
    stands_alone = len(previous) <= 0.7 * width or bool(_ENDED.search(previous))
    return is_short and stands_alone and not following[:1].islower() and not re.search(r"[:=]\s", line)


def _blocks(text: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each heading with no sentences, and the sentences of each paragraph or table with no heading."""
    plain = re.sub(r"\*\*|\]\([^()\s]{1,500}\)", lambda found: "]" * (found[0] != "**"), text)
    lines = [line.strip() for line in plain.splitlines() if not _RULE.fullmatch(line) or not line.strip()]
    width = max(map(len, lines), default=0)
    paragraph: list[str] = []

    def ended() -> Iterator[tuple[str, list[str]]]:
        yield "", list(sentences_of(" ".join(" ".join(paragraph).split())))
        paragraph.clear()

    for columns, group in itertools.groupby(range(len(lines)), lambda at: len(_cells(lines[at]))):
        numbers = list(group)
        if columns > 1 and len(numbers) >= FEWEST_ROWS:
            yield from ended()
            yield "", list(_table_sentences([_cells(lines[at]) for at in numbers]))
            continue
        for at in numbers:
            line = lines[at]
            marked = _HEADING.fullmatch(line[:1000])
            following = "".join(lines[at + 1 : at + 2])
            is_heading = marked or (line and _is_heading(line, "".join(paragraph[-1:]), following, width))
            item = _ITEM.match(line)
            if is_heading or item or not line:
                yield from ended()
            if is_heading:
                yield " ".join((marked[2] if marked else line).split()), []
            elif line:
                paragraph.append(line[item.end() if item else 0 :])
    yield from ended()


def _sections(text: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each heading with the sentences under it. Those before the first heading have an empty one."""
    heading = ""
    sentences: list[str] = []
    for new_heading, more in _blocks(text):
        if new_heading:
            yield heading, sentences
            heading = new_heading
            sentences = []
        sentences += more
    yield heading, sentences


def _in_even_parts(sentences: Sequence[str]) -> Iterator[tuple[str, ...]]:
    ends = list(itertools.accumulate(map(len, sentences)))
    count = math.ceil(ends[-1] / PASSAGE_CHARACTERS)
    for _, part in itertools.groupby(range(len(ends)), lambda at: (ends[at] - 1) * count // ends[-1]):
        yield tuple(sentences[at] for at in part)


def passages_of(text: str, name: str) -> Iterator[Passage]:
    """A document that begins with no heading has `name` for a title."""
    sections = [each for each in _sections(text) if any(each)]
    if not sections:
        return
    document = sections[0][0][:LONGEST_TITLE] or name
    bare: list[str] = []
    for number, (heading, own) in enumerate(sections):
        if not own and number + 1 < len(sections):
            bare += [heading] * (number > 0)  # it may be a fact, in a list that has no marks
            continue
        is_list = len(bare) > 1 or not own
        sentences = [*bare, heading, *own] if is_list else own
        parts = [document] if is_list else [document, *bare, heading]
        title = ": ".join(dict.fromkeys(each[:LONGEST_TITLE] for each in parts if each))
        bare = []
        yield from (Passage(title, part) for part in _in_even_parts(sentences))


def _texts(file: DataFile, settings: TextSettings) -> Iterator[Iterator[str]]:
    """Yields the chunks of each document in a file."""
    layout = format_of(file, settings)
    if layout == "text":
        yield file.chunks()
        return
    schema, records = records_of(file, layout, settings, Tally())
    for place, record in records:
        try:
            if isinstance(record, RecordError):
                raise record
            content = schema.read(record, lambda _: None)[1]
        except RecordError as error:
            if settings.skip_invalid:
                continue
            raise NbllmError(f"{file.name}, {place}: {error}.") from None
        if not isinstance(content, str):
            raise NbllmError(
                f"{file.name}, {place} is an example, and --objective facts reads documents. "
                "Leave out --objective to train on examples, or give them with --questions."
            )
        yield iter([content])


def read_passages(files: Sequence[DataFile], settings: TextSettings) -> list[Passage]:
    passages: list[Passage] = []
    size = 0
    for file in files:
        if file.refusal:
            raise NbllmError(file.refusal)
        name = re.sub(r"[-_]+", " ", PurePath(file.name).stem)
        for chunks in _texts(file, settings):
            parts = []
            for chunk in chunks:
                parts.append(chunk)
                size += len(chunk)
                if size > MOST_CHARACTERS:
                    raise NbllmError(
                        f"{name_of(files)} has more than {MOST_CHARACTERS:,} characters, which is the most "
                        "for --objective facts. Give only the documents that matter most."
                    )
            passages += passages_of("".join(parts), name)
    if not passages:
        raise NbllmError(f"{name_of(files)} holds no text.")
    return list(dict.fromkeys(passages))
