"""Tokenizes replies, each after the very tokens that a server makes of its prompt."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbllm.datasets.notices import Note, reinterpreted
from nbllm.datasets.replies import Reply
from nbllm.dtypes import Array
from nbllm.text.tokenizer import Tokenizer

_BORDER = reinterpreted("has a reply that is tokenized apart from its prompt, as when served", logging.DEBUG)


@dataclass
class _Sequence:
    tokens: list[int]
    #: The start and stop of each reply with its end marker.
    spans: list[tuple[int, int]]
    trailer: list[int]


class ReplyEncoder:
    """For one batch of replies, whose texts are encoded together."""

    def __init__(self, tokenizer: Tokenizer, replies: Sequence[Reply], parse_special: bool) -> None:
        self._tokenizer, self._parse_special = tokenizer, parse_special
        texts = [text for reply in replies for text in (reply.prompt, reply.prompt + reply.text)]
        self._trailer = functools.cache(self._encode_trailer)
        self._encoded = dict(zip(texts, tokenizer.encode_many(texts, parse_special), strict=True))

    def _encode_trailer(self, stop: int, trailer: str) -> list[int]:
        text = self._tokenizer.tokens[stop] + trailer
        return list(self._tokenizer.encode(text, parse_special=True)[1:].tolist()) if trailer else []

    def tokens(self, reply: Reply, note: Note) -> tuple[list[int], list[int]]:
        """The prompt's, and those with the reply's after them."""
        prompt, whole = self._encoded[reply.prompt], self._encoded[reply.prompt + reply.text]
        if whole[: len(prompt)] != prompt:  # a token spans the border, which a model could never write
            (rest,) = self._tokenizer.encode_continuations([reply.text], self._parse_special)
            whole = prompt + rest.tolist()
            note(_BORDER)
        bos = self._tokenizer.bos
        opening = [] if bos is None or prompt[:1] == [bos] else [bos]  # as llama.cpp adds it to serve
        return opening + prompt, [*opening, *whole, reply.stop]

    def sequences(
        self, replies: Sequence[Reply], limit: int, trains_prompts: bool, note: Note
    ) -> tuple[list[Array], int]:
        """Those of one conversation, and the number of its replies that fit `limit` inputs.

        Replies share a sequence wherever a later prompt begins with all that came before.
        """
        sequences: list[_Sequence] = []
        for reply in replies:
            prompt, whole = self.tokens(reply, note)
            if not 1 < len(whole) <= limit + 1:
                break
            is_continued = sequences and prompt[: len(sequences[-1].tokens)] == sequences[-1].tokens
            earlier = sequences.pop().spans if is_continued else []
            spans = [*earlier, (len(prompt), len(whole))]
            sequences.append(_Sequence(whole, spans, self._trailer(reply.stop, reply.trailer)))
        fitting = sum(len(each.spans) for each in sequences)
        if trains_prompts and sequences:  # the prompt that several sequences share trains only once
            sequences[-1].spans = [(1, len(sequences[-1].tokens))]
        return list(map(_marked, sequences)), fitting


def _marked(sequence: _Sequence) -> Array:
    tokens = np.array(sequence.tokens + sequence.trailer, np.int32)
    marked = ~tokens
    for start, stop in sequence.spans:
        targets = slice(max(1, start), stop)
        marked[targets] = tokens[targets]
    return marked
