"""Tokenizes files into samples, and counts what was cut, changed or left out."""

import functools
import logging
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from nbllm.datasets.chat.markers import TypedMarkers
from nbllm.datasets.chat.omissions import Omissions
from nbllm.datasets.chat.replies import Reply, ReplyEncoder, ReplyFinder
from nbllm.datasets.chat.template import ChatTemplate, Rendered
from nbllm.datasets.notices import Note, Notice, RecordError, Tally, reinterpreted
from nbllm.datasets.read.files import DataFile
from nbllm.datasets.read.layouts import FORMAT_NAMES, doubt_about_text, format_of, records_of
from nbllm.datasets.read.messages import Conversation
from nbllm.datasets.read.pairs import SAME_REPLIES, Labelled, Pair, main_content
from nbllm.datasets.read.records import Schema
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.formats.chat_format import ChatFormat
from nbllm.formats.model_file import ModelFile
from nbllm.settings import TextSettings
from nbllm.settings.running import LONGEST_DEFAULT_CONTEXT
from nbllm.text.pieces import encode_in_pieces
from nbllm.text.reading import expand_escapes
from nbllm.text.tokenizer import Tokenizer

#: Records are rendered and tokenized in batches of at most this size.
BATCH_RECORDS = 256
BATCH_CHARACTERS = 2**18
_KIND_NAMES = {"completion": "prompt/completion", "sharegpt": "ShareGPT", "alpaca": "Alpaca"}
_PLAIN_PAIR = "pair of texts"
_FORMATTED_PROMPT = "prompt that is in the chat format already"
_INVALID = reinterpreted("is invalid and skipped", logging.WARNING)
_EMPTY = Notice("is left out for having no text, no prompt or no reply")
_CUT = Notice("is cut at a turn to fit a window; a larger -c keeps more")
_LONG = Notice("is left out because the first reply does not fit a window; a larger -c keeps more")
_LONG_PAIR = Notice(
    "is left out because one of its two replies does not fit a window; a larger -c keeps more"
)
_COSTLY = Notice(
    f"is longer than {LONGEST_DEFAULT_CONTEXT:,} tokens, so the window grows, and takes more memory. "
    f"If there is too little, -c {LONGEST_DEFAULT_CONTEXT} cuts such samples or leaves them out"
)
_UNREACHABLE = Notice("is left out because the chat template's prompt does not lead to the reply")
_FRAMED = reinterpreted("has its own BOS or EOS, so none is added", logging.DEBUG)


@dataclass
class Sample:
    """The tokens of one record or text. A token that is only context is stored as ~token."""

    file: str
    origin: str
    #: A sequence is one run of attention, in pieces. A conversation may need several, and a text has one.
    sequences: Sequence[Iterable[Array]]
    is_record: bool = True
    last_reply: "LastReply | None" = None
    #: The last sequence is a negative example: a reply that the model should learn to avoid.
    is_negative: bool = False


class LastReply(NamedTuple):
    """The last of a conversation's replies that fits a window."""

    record: Any
    conversation: Conversation
    #: The reply's index among the messages.
    at: int
    reply: Reply
    #: How many of the tokens of the sample's last sequence are its prompt's, and how many its own.
    prompt_tokens: int
    tokens: int


@dataclass
class _Item:
    """A record on its way to being a sample."""

    origin: str
    #: The record's number among all the records and texts of the files.
    number: int
    record: Any
    kind: str = ""
    #: None once the record is left out.
    content: str | Conversation | None = None
    replies: list[Reply] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    error: Exception | None = None
    last_reply: LastReply | None = None
    #: A record's second conversation, which goes through the same steps and shares the notices.
    second: "_Item | None" = None
    is_negative: bool = False


def _chats(items: list[_Item]) -> list[tuple[_Item, Conversation]]:
    sides = (side for item in items for side in (item, item.second) if side)
    return [(side, side.content) for side in sides if isinstance(side.content, Conversation)]


class SampleReader:
    """Reads files into samples, with one model's tokenizer and chat template."""

    def __init__(
        self, model: ModelFile, settings: TextSettings, limit: int, today: date, is_earlier: bool = False
    ) -> None:
        """A conversation is cut to `limit` inputs. `today` is for the templates that print a date.

        `is_earlier` gives the tokens that a checkpoint from before the third reading began with: labelled
        texts are documents, typed markers are prose, and doubtful files are not refused.
        """
        if settings.system_prompt is None:
            settings = replace(settings, system_prompt=ChatFormat.of_model(model).system_prompt)
        self.model = model
        self.settings = settings
        self.limit = limit
        self.tokenizer = Tokenizer(model)
        self.template = ChatTemplate(model, self.tokenizer, settings, today)
        self.finder = ReplyFinder(model, self.template, self.tokenizer, limit)
        self._omissions = Omissions(self.template, self.finder.thoughts)
        self.is_earlier = is_earlier
        self._markers = TypedMarkers(self.tokenizer, self.template, settings, is_earlier)

    def is_one_text(self, files: Sequence[DataFile]) -> bool:
        """Tells whether the files are one plain text. A job that writes replies reads one as prompts."""
        return len(files) == 1 and format_of(files[0], self.settings) == "text" and not self.settings.asks_for

    def text_pieces(self, file: DataFile, keep_final_newline: bool = False) -> Iterator[Array]:
        chunks: Iterable[str] = file.chunks(keep_final_newline)
        if self.settings.escape:
            chunks = [expand_escapes("".join(chunks), file.name)]
        parse_special = self._parses_markers(file, lambda _: None)
        return encode_in_pieces(self.tokenizer, chunks, parse_special, file.name)

    def notices_of(self, file: DataFile) -> list[Notice]:
        """Returns the notices about a file as a whole, or refuses the file."""
        if file.refusal and not self.is_earlier:
            raise NbllmError(file.refusal)
        if format_of(file, self.settings) != "text":
            return file.notices
        notices = list(file.notices)
        if doubt := doubt_about_text(file, self.settings, self.is_earlier):
            notices.append(doubt)
        if not self.settings.asks_for:  # otherwise its lines are prompts
            self._parses_markers(file, notices.append)
        return notices

    def _parses_markers(self, file: DataFile, note: Note) -> bool:
        # The text of a PDF or a web page can only be quoting them.
        is_prose = file.verbatim or file.kind is not None or self.settings.data_format == "text"
        try:
            return self._markers.are_tokens(file.chunks(), is_prose, "--data-format text", note)
        except RecordError as error:
            raise NbllmError(f"{file.name}: {error}.") from None

    @functools.cached_property
    def _eos(self) -> int:
        return self.tokenizer.require_eos()

    def _framed(self, pieces: Iterable[Array], eos: int | None, note: Note) -> Iterator[Array]:
        """Adds BOS and EOS around a text's tokens, unless the text spells its own."""
        last = None
        for piece in filter(len, pieces):
            if last is None and self.tokenizer.bos is not None:
                if piece[0] == self.tokenizer.bos:
                    note(_FRAMED)
                else:
                    yield np.array([self.tokenizer.bos], np.int32)
            last = piece[-1]
            yield piece
        if eos is not None and last == eos:
            note(_FRAMED)
        elif eos is not None:
            yield np.array([eos], np.int32)

    def read(
        self, files: Sequence[DataFile], tally: Tally, wanted: Container[int] | None = None
    ) -> Iterator[Sample]:
        """Yields the samples. One text alone is framed as in llama.cpp, and among others ends with EOS.

        `wanted` chooses records and texts by their numbers.
        """
        alone = self.is_one_text(files)
        try:
            for file in files:
                layout = format_of(file, self.settings)
                note = functools.partial(tally.note, origin=file.name)
                for notice in self.notices_of(file):
                    note(notice)
                if layout != "text" or self.settings.asks_for:
                    yield from self._records(file, layout, tally, wanted)
                    continue
                tally.kinds[file.kind or FORMAT_NAMES[layout]] += 1
                number = tally.read
                tally.read += 1
                if not any(chunk.strip() for chunk in file.chunks()):
                    note(_EMPTY)
                    tally.left_out.append(number)
                elif wanted is None or number in wanted:
                    eos = self.tokenizer.eos if alone else self._eos
                    pieces = self._framed(self.text_pieces(file), eos, note)
                    yield Sample(file.name, file.name, [pieces], is_record=False)
        finally:
            self.template.close()

    def _records(
        self, file: DataFile, layout: str, tally: Tally, wanted: Container[int] | None
    ) -> Iterator[Sample]:
        """Pipelines three batches: one in the template's process, one in the tokenizer and one here."""
        schema, records = records_of(file, layout, self.settings, tally, self.is_earlier)

        def wanted_items() -> Iterator[_Item]:
            for place, record in records:
                number = tally.read
                tally.read += 1
                if wanted is None or number in wanted:
                    yield self._parsed(_Item(f"{file.name}, {place}", number, record), schema)

        batches = _in_batches(wanted_items())
        with ThreadPoolExecutor(1) as thread:
            rendering = _one_ahead((items, self._start_rendering(items)) for items in batches)
            encoding = _one_ahead(
                (items, self._start_encoding(items, wait(), thread)) for items, wait in rendering
            )
            for items, encoder in encoding:
                yield from self._samples(file, layout, items, encoder.result(), tally)

    def _start_rendering(self, items: list[_Item]) -> Callable[[], list[Rendered]]:
        return self.finder.start([chat for _, chat in _chats(items)])

    def _start_encoding(
        self, items: list[_Item], rendered: list[Rendered], thread: ThreadPoolExecutor
    ) -> Future[ReplyEncoder]:
        chats = [item for item, _ in _chats(items)]
        for item, ready in zip(chats, rendered, strict=True):
            self._find_replies(item, ready)
        parse_special = self.template.exists or self.settings.parse_special
        replies = [reply for item in chats for reply in item.replies]
        return thread.submit(ReplyEncoder, self.tokenizer, replies, parse_special)

    def _parsed(self, item: _Item, schema: Schema) -> _Item:
        note = item.notices.append
        try:
            if isinstance(item.record, RecordError):
                raise item.record
            item.kind, record = schema.read(item.record, note)
        except RecordError as error:
            item.error = error
            return item
        if not schema.pairs.admits(record, item.origin, note):
            return item
        if isinstance(record, Pair) and record.is_plain_text:
            item.kind = _PLAIN_PAIR
        if isinstance(record, Pair) and schema.pairs.is_required:
            item.second = replace(item, content=self.finder.fitted(record.sides[1], note), replies=[])
            item.is_negative = True
        elif isinstance(record, Labelled):
            item.is_negative = not record.is_good
        content = main_content(record)
        if not (content.strip() if isinstance(content, str) else content.replies):
            note(_EMPTY)
        elif isinstance(content, str):
            item.content = content
        else:
            item.content = self.finder.fitted(content, note)
        return item

    def _samples(
        self, file: DataFile, layout: str, items: list[_Item], encoder: ReplyEncoder, tally: Tally
    ) -> Iterator[Sample]:
        for item in items:
            sequences = self._tokenized(item, encoder)
            if item.second:
                sequences = _paired(item, sequences, self._tokenized(item.second, encoder))
            if not sequences:
                tally.left_out.append(item.number)
            if item.error:
                self._skip(item, tally)
                continue
            tally.kinds[f"{self._kind_name(item.kind)} in {FORMAT_NAMES[layout]}"] += 1
            tally.has_replies |= bool(item.replies)
            if isinstance(item.content, Conversation):
                tally.has_tools |= bool(item.content.tools)
                first = item.content.messages[0]
                tally.note_system_prompt(first["content"] if first["role"] == "system" else None)
            for notice in dict.fromkeys(item.notices):
                tally.note(notice, item.origin)
            if sequences:
                yield Sample(
                    file.name,
                    item.origin,
                    sequences,
                    last_reply=item.last_reply,
                    is_negative=item.is_negative,
                )

    def _kind_name(self, kind: str) -> str:
        if kind in ("text", _PLAIN_PAIR, _FORMATTED_PROMPT):
            return kind
        way = "through the chat template" if self.template.exists else "with no chat template"
        return f"{_KIND_NAMES.get(kind, kind)} ({way})"

    def _skip(self, item: _Item, tally: Tally) -> None:
        is_broken = isinstance(item.error, UnicodeError)
        cause = "it holds half of a Unicode surrogate pair" if is_broken else item.error
        if not self.settings.skip_invalid:
            raise NbllmError(f"{item.origin}: {cause}. --skip-invalid leaves such records out.")
        tally.note(_INVALID, f"{item.origin}: {cause}")

    def _replies(self, item: _Item, chat: Conversation, ready: Rendered, note: Note) -> list[Reply] | None:
        if item.kind in (_PLAIN_PAIR, _FORMATTED_PROMPT):
            return self.finder.untemplated(chat, False, note)
        if self.template.exists:
            return self.finder.replies(chat, ready, note)
        roles = [message["role"] for message in chat.messages if message["role"] != "system"]
        if item.kind in ("messages", "sharegpt") or roles != ["user", "assistant"]:
            raise NbllmError(
                f"{item.origin} is a conversation, and there is no chat template for {self.model.name}. "
                "Use an instruct model, or give --chat-template chatml or a Jinja file."
            )
        return self.finder.untemplated(chat, item.kind == "alpaca", note)

    def _find_replies(self, item: _Item, ready: Rendered) -> None:
        assert isinstance(item.content, Conversation)
        try:
            if item.kind in ("completion", "prompt") and self._markers.is_formatted_prompt(item.content):
                item.kind = _FORMATTED_PROMPT
            elif item.kind == "completion":
                self._markers.require_unformatted(item.content)
            replies = self._replies(item, item.content, ready, item.notices.append)
            for reply in replies or ():
                (reply.prompt + reply.text).encode()  # here, a broken one does not spoil its batch
        except (RecordError, UnicodeError) as error:
            item.content = None
            item.error = error
            return
        if replies is None:
            item.content = None
            item.notices.append(_UNREACHABLE)
        item.replies = replies or []

    def _tokenized(self, item: _Item, encoder: ReplyEncoder) -> list[list[Array]]:
        content = item.content
        note = item.notices.append
        if content is None:
            return []
        if isinstance(content, str):
            try:
                is_prose = self.settings.data_kind == "text"
                parses = self._markers.are_tokens([content], is_prose, "--data-kind text", note)
                pieces = encode_in_pieces(self.tokenizer, [content], parses, item.origin)
                return [list(self._framed(pieces, self._eos, note))]
            except (RecordError, UnicodeError) as error:
                item.error = error
                return []
        sequences, fitting = encoder.sequences(item.replies, self.limit, self.settings.train_on_prompts, note)
        if fitting < len(content.replies):
            note(_CUT if fitting else _LONG)
        if self.settings.context is None and any(len(x) - 1 > LONGEST_DEFAULT_CONTEXT for x in sequences):
            note(_COSTLY)
        if fitting:
            find = functools.partial(self._replies, item, ready={}, note=lambda _: None)
            item.notices += self._omissions.of(content, item.replies[:fitting], find)
            reply = item.replies[fitting - 1]
            at = content.replies[fitting - 1]
            prompt, whole = encoder.tokens(reply, note)
            reply_tokens = len(whole) - len(prompt)
            item.last_reply = LastReply(item.record, content, at, reply, len(prompt), reply_tokens)
        return [[tokens] for tokens in sequences]


def _paired(item: _Item, first: list[list[Array]], second: list[list[Array]]) -> list[list[Array]]:
    """Joins the sequences of a record's two conversations, which are used together or not at all."""
    assert item.second
    item.error = item.error or item.second.error
    if _CUT in item.notices or _LONG in item.notices:
        others = [notice for notice in item.notices if notice not in (_CUT, _LONG)]
        item.notices[:] = [*others, _LONG_PAIR]
        return []
    if not (first and second):
        return []
    if len(first) + len(second) > 2:
        item.error = RecordError(
            "a side has several replies, and the chat template rewrites the earlier ones"
        )
    elif np.array_equal(first[0][0], second[0][0]):
        item.error = RecordError(SAME_REPLIES)
    return [] if item.error else first + second


def _one_ahead[Work](started: Iterable[Work]) -> Iterator[Work]:
    """Yields each piece of work only once the next has been started."""
    waiting: list[Work] = []
    for work in started:
        yield from waiting
        waiting = [work]
    yield from waiting


def _in_batches(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(str(item.record))
        if len(batch) == BATCH_RECORDS or size >= BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
