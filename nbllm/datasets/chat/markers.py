"""Decides what the chat markers are that were typed into a text: the model's tokens, prose, or a mistake.

A text that begins or ends with one was formatted by a template. One that only has them inside may be
quoting them, and nothing tells which, so the user is asked.
"""

import logging
import re
from collections.abc import Iterable

from nbllm.datasets.chat.template import ChatTemplate
from nbllm.datasets.notices import Note, Notice, RecordError
from nbllm.datasets.read.messages import Conversation
from nbllm.settings import TextSettings
from nbllm.text.tokenizer import Tokenizer

#: The common families' markers, so that a text that was formatted for another model is known too.
_BOS = "<s> <bos> <|begin_of_text|> <|startoftext|> <|endoftext|> <｜begin▁of▁sentence｜>"
_OPENERS = (
    "<|im_start|> [INST] <|start_header_id|> <start_of_turn> <|turn> <|start|> <|system|> <|user|> <｜User｜>"
)
_CLOSERS = "</s> <eos> <|im_end|> <|eot_id|> <|end|> <end_of_turn> <turn|> <|endoftext|> <|end_of_text|>"
#: So many characters at either end of a text hold its marker.
_EDGE = 128
_FORMATTED = Notice("is in a chat format already, so its markers are read as tokens", logging.INFO)


def _any_of(markers: Iterable[str]) -> str:
    return "|".join(map(re.escape, markers)) or "(?!)"


_OPENING = re.compile(rf"\s*(?:{_any_of(_BOS.split())})?\s*({_any_of(_OPENERS.split())})")


class TypedMarkers:
    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate, settings: TextSettings, is_earlier: bool
    ) -> None:
        """`is_earlier` is as for `SampleReader`."""
        self._template = template
        self._settings = settings
        self._is_earlier = is_earlier
        special = tokenizer.special
        self._tokens = set(special.spellings.values())
        end_markers = [special.spellings[at] for at in sorted(tokenizer.end_ids & special.control)]
        self._end_marker = re.compile(_any_of(end_markers))
        self._closing = re.compile(rf"({_any_of(end_markers + _CLOSERS.split())})\s*\Z")

    def are_tokens(self, chunks: Iterable[str], is_prose: bool, prose_flag: str, note: Note) -> bool:
        """Tells whether a text's markers are read as tokens. `prose_flag` is the flag for `is_prose`."""
        if self._settings.parse_special:
            return True
        start = ""
        end = ""
        inside = None
        for chunk in chunks:
            start += chunk[: _EDGE - len(start)]
            inside = inside or self._end_marker.search(end + chunk)
            end = (end + chunk[-_EDGE:])[-_EDGE:]
        if is_prose or self._is_earlier:
            if inside:
                advice = "To read markers as their tokens, give --parse-special"
                note(Notice(f"has the marker {inside[0]}, which is read as plain text. {advice}"))
            return False
        at_edges = [found[1] for found in (_OPENING.match(start), self._closing.search(end)) if found]
        for marker in at_edges:
            # Some templates, such as Llama 2's, write markers that are only text.
            if marker not in self._tokens and marker not in self._template.source:
                raise RecordError(
                    f"it is formatted for another model, as this one has no marker {marker}. Give chats as "
                    f"messages and texts without markers, or give {prose_flag} to read them as prose"
                )
        if at_edges:
            note(_FORMATTED)
        elif inside:
            raise RecordError(
                f"it has the marker {inside[0]} inside it. Give --parse-special to read markers as their "
                f"tokens, or {prose_flag} to read them as prose"
            )
        return bool(at_edges)

    def is_formatted_prompt(self, conversation: Conversation) -> bool:
        """TRL applies no template to a prompt that is a text, so its data may have the model's markers."""
        if self._is_earlier or self._settings.data_kind or not self._settings.asks_for:
            return False
        opening = _OPENING.match(conversation.messages[0]["content"])
        return len(conversation.messages) == 2 and opening is not None and opening[1] in self._template.source

    def require_unformatted(self, completion: Conversation) -> None:
        """Refuses a prompt with a template's markers: it would be formatted twice, or read as prose."""
        if self._is_earlier or self._settings.data_kind:
            return
        texts = [message["content"] for message in completion.messages if message["role"] != "system"]
        opening = _OPENING.match(texts[0])
        as_it_is = "or --data-kind completion to read the record as it is"
        if self._template.exists:
            if opening:
                raise RecordError(
                    f"its prompt begins with the marker {opening[1]}, and the chat template would add more. "
                    f"Give --chat-template none --parse-special, {as_it_is}"
                )
        elif not self._settings.parse_special and (found := self._end_marker.search("\n".join(texts))):
            raise RecordError(
                f"it has the marker {found[0]}. Give --parse-special to read it as a token, {as_it_is}"
            )
