"""Tokenizes files into samples, and counts what was cut or left out."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

import numpy as np

from nbllm.datasets.layouts import FORMAT_NAMES, format_of, looks_like_json_lines, records_of
from nbllm.datasets.records import Conversation, RecordError, Schema
from nbllm.datasets.replies import ReplyFinder, Transcript
from nbllm.datasets.template import ChatTemplate
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.settings import TextSettings
from nbllm.text.pieces import encode_in_pieces
from nbllm.text.reading import TextFile, expand_escapes
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_KIND_NAMES = {"completion": "prompt/completion", "sharegpt": "ShareGPT", "alpaca": "Alpaca"}
_LOSSES = {
    "invalid": "invalid and skipped",
    "empty": "left out for having no text, no prompt or no reply",
    "cut": "cut at a turn to fit a window; a larger -c keeps more",
    "long": "left out because the first reply does not fit a window; a larger -c keeps more",
    "unreachable": "left out because the chat template's prompt does not lead to the reply",
}


@dataclass
class Sample:
    """A token that is only context, and no target, is stored as its complement: ~token."""

    file: str
    origin: str
    #: Each is one run of attention, in pieces. A conversation may need several, and all else has one.
    sequences: list[Iterable[Array]]
    is_record: bool = True


@dataclass
class Tally:
    #: Records or files, by their description.
    kinds: Counter[str] = field(default_factory=Counter)
    losses: Counter[str] = field(default_factory=Counter)
    #: Where each kind of loss first happened.
    examples: dict[str, str] = field(default_factory=dict)

    def lose(self, loss: str, origin: str) -> None:
        self.losses[loss] += 1
        self.examples.setdefault(loss, origin)

    def report(self, name: str, has_samples: bool) -> None:
        losses = [
            f"{count:,} sample{'s are' if count > 1 else ' is'} {_LOSSES[loss]} "
            f"(first: {self.examples[loss]})."
            for loss, count in self.losses.items()
        ]
        if not has_samples:
            problem = "has no usable sample" if losses else "is empty"
            raise NbllmError(" ".join([f"{name} {problem}.", *losses]))
        log.info("%s: %s.", name, "; ".join(f"{count:,} × {kind}" for kind, count in self.kinds.items()))
        for line in losses:
            log.warning("%s", line)


class SampleReader:
    def __init__(self, model: ModelFile, settings: TextSettings, limit: int, today: date) -> None:
        """A conversation is cut to `limit` inputs. `today` is for the templates that print a date."""
        self.model, self.settings, self.limit = model, settings, limit
        self.tokenizer = Tokenizer(model)
        self.template = ChatTemplate(model, self.tokenizer, settings, today)
        self._finder, self._schema = ReplyFinder(self.template, self.tokenizer), Schema(settings)

    def is_one_text(self, files: Sequence[TextFile]) -> bool:
        return len(files) == 1 and format_of(files[0], self.settings) == "text"

    def text_pieces(self, file: TextFile, keep_final_newline: bool = False) -> Iterator[Array]:
        chunks: Iterable[str] = file.chunks(keep_final_newline)
        if self.settings.escape:
            chunks = [expand_escapes("".join(chunks), file.name)]
        return encode_in_pieces(self.tokenizer, chunks, self.settings.parse_special, file.name)

    def _framed(self, pieces: Iterable[Array], eos: int | None) -> Iterator[Array]:
        before, after = (np.array([] if x is None else [x], np.int32) for x in (self.tokenizer.bos, eos))
        return itertools.chain([before], pieces, [after])

    @functools.cached_property
    def _eos(self) -> int:
        return self.tokenizer.require_eos()

    def read(self, files: Sequence[TextFile], tally: Tally) -> Iterator[Sample]:
        """One text alone is framed as llama.cpp frames it. Among others, each ends with EOS."""
        alone = self.is_one_text(files)
        try:
            for file in files:
                layout = format_of(file, self.settings)
                if layout != "text":
                    yield from self._records(file, layout, tally)
                    continue
                tally.kinds[FORMAT_NAMES[layout]] += 1
                if not self.settings.data_format and looks_like_json_lines(file):
                    log.warning(
                        "%s is read as plain text. If it is JSON Lines, give --data-format jsonl.", file.name
                    )
                if any(chunk.strip() for chunk in file.chunks()):
                    pieces = self._framed(self.text_pieces(file), self.tokenizer.eos if alone else self._eos)
                    yield Sample(file.name, file.name, [pieces], is_record=False)
                else:
                    tally.lose("empty", file.name)
        finally:
            self.template.close()

    def _records(self, file: TextFile, layout: str, tally: Tally) -> Iterator[Sample]:
        for place, record in records_of(file, layout, self._schema):
            origin = f"{file.name}, {place}"
            try:
                kind, sequences, loss = self._tokenized(record, origin)
            except (RecordError, UnicodeError) as error:
                cause = (
                    error if isinstance(error, RecordError) else "it holds half of a Unicode surrogate pair"
                )
                if not self.settings.skip_invalid:
                    raise NbllmError(f"{origin}: {cause}. --skip-invalid leaves such records out.") from None
                tally.lose("invalid", f"{origin}: {cause}")
                continue
            tally.kinds[f"{kind} in {FORMAT_NAMES.get(layout, layout.upper())}"] += 1
            if loss:
                tally.lose(loss, origin)
            if sequences:
                yield Sample(file.name, origin, sequences)

    def _tokenized(self, record: Any, origin: str) -> tuple[str, list[Iterable[Array]], str | None]:
        """The record's description, its sequences, and what of it was lost."""
        if isinstance(record, RecordError):
            raise record
        kind, content = self._schema.read(record)
        name = _KIND_NAMES.get(kind, kind)
        if isinstance(content, str):
            if not content.strip():
                return name, [], "empty"
            pieces = list(encode_in_pieces(self.tokenizer, [content], self.settings.parse_special, origin))
            return name, [self._framed(pieces, self._eos)], None
        name += " (through the chat template)" if self.template.exists else " (with no chat template)"
        if not content.replies:
            return name, [], "empty"
        if self.template.exists:
            transcripts = self._finder.transcripts(content, self.limit)
        else:
            transcripts = [self._untemplated(kind, content, origin)]
        if transcripts is None:
            return name, [], "unreachable"
        marked = [self._marked(each, is_last=each is transcripts[-1]) for each in transcripts]
        kept = sum(replies for _, replies in marked)
        loss = None if kept == len(content.replies) else "cut" if kept else "long"
        return name, [[tokens] for tokens, replies in marked if replies], loss

    def _untemplated(self, kind: str, conversation: Conversation, origin: str) -> Transcript:
        *asked, reply = (message["content"] for message in conversation.messages)
        roles = [message["role"] for message in conversation.messages if message["role"] != "system"]
        if kind in ("messages", "sharegpt") or roles != ["user", "assistant"]:
            raise NbllmError(
                f"{origin} is a conversation, and there is no chat template for {self.model.name}. "
                "Use an instruct model, or give --chat-template chatml or a Jinja file."
            )
        if kind == "alpaca":
            asked[-1] = f"### Instruction:\n{asked[-1]}\n\n### Response:\n"
        prompt = "\n\n".join(asked)
        return Transcript(prompt + reply, [(len(prompt), len(prompt + reply))])

    def _marked(self, transcript: Transcript, is_last: bool) -> tuple[Array, int]:
        """The tokens up to the last reply that fits, and the number of replies that do."""
        offsets = [offset for span in transcript.spans for offset in span]
        parse_special = self.template.exists or self.settings.parse_special
        tokens, bounds = self.tokenizer.encode_with_bounds(transcript.text, offsets, parse_special)
        if not self.template.exists:
            tokens, bounds[-1] = np.append(tokens, np.int32(self._eos)), bounds[-1] + 1
        if (bos := self.tokenizer.bos) is not None and tokens[0] != bos:  # as llama.cpp adds it to serve
            tokens, bounds = np.insert(tokens, 0, bos), bounds + 1
        spans = [(start, stop) for start, stop in bounds.reshape(-1, 2) if 1 < stop <= self.limit + 1]
        if len(spans) < len(transcript.spans):
            tokens = tokens[: spans[-1][1] if spans else 0]
        trained = np.zeros(len(tokens), bool)
        for start, stop in spans:
            # The prompt that several transcripts share trains only once.
            trained[0 if self.settings.train_on_prompts and is_last else start : stop] = True
        trained[:1] = False
        return np.where(trained, tokens, ~tokens), len(spans)
