"""Finds what a model must write for each reply of a conversation, for any template.

A reply follows the very prompt that a server would send for it, and runs up to a token on which servers stop.
It is found by rendering the conversation up to it, so a message that quotes a marker cannot mislead.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nbllm.datasets.chat.endings import Endings
from nbllm.datasets.chat.probes import QUESTION, CallShape
from nbllm.datasets.chat.template import ChatTemplate, Rendered, text_of
from nbllm.datasets.chat.thoughts import Thoughts
from nbllm.datasets.notices import Note, RecordError, reinterpreted
from nbllm.datasets.read.messages import (
    ANSWER,
    Conversation,
    Message,
    plain_reply,
    split_reasoning,
    with_reasoning,
)
from nbllm.dtypes import Array
from nbllm.formats.model_file import ModelFile
from nbllm.text.pieces import is_far_too_long
from nbllm.text.tokenizer import Tokenizer

#: Later replies are rendered one by one, as they may not fit a window.
REPLIES_AHEAD = 8
#: The last characters of a prompt, by which its end is found in another rendering.
ANCHOR = 8
#: Room for the tokens that a template writes after a reply has ended.
_UNTRAINED_TAIL = 256
_INLINE = reinterpreted("has a <think> block, which is read as its reasoning", logging.DEBUG)
_RESHAPED = reinterpreted(
    "has tool calls that are passed in the shape that the template takes", logging.DEBUG
)
_BORDER = reinterpreted("has a reply that is tokenized apart from its prompt, as when served", logging.DEBUG)
_COMPOSED = reinterpreted("has a reply that continues the prompt's thought block, or gets one", logging.DEBUG)


class Reply(NamedTuple):
    prompt: str
    text: str
    #: The token after the text.
    stop: int
    #: What the template writes after that. The model has stopped by then, so it does not train.
    trailer: str


class ReplyFinder:
    def __init__(self, model: ModelFile, template: ChatTemplate, tokenizer: Tokenizer, limit: int) -> None:
        """No reply is looked for beyond `limit` tokens, as rendering every one takes quadratic time."""
        self._template = template
        self._tokenizer = tokenizer
        self._limit = limit
        self._calls = CallShape(template)
        self.thoughts = Thoughts(template)
        self.endings = Endings(model, template, tokenizer)

    def fitted(self, conversation: Conversation, note: Note) -> Conversation:
        """Moves a conversation's reasoning and tool calls to where this template looks for them."""
        if not self._template.exists:
            return conversation
        messages = [self._fitted(x, note) if x["role"] == "assistant" else x for x in conversation.messages]
        return conversation if messages == conversation.messages else replace(conversation, messages=messages)

    def _fitted(self, message: Message, note: Note) -> Message:
        if "</think>" in message["content"] and "thinking" not in message and not self.thoughts.leaves_inline:
            reasoning, answer = split_reasoning(message["content"])
            message = with_reasoning(message | {"content": answer}, reasoning)
            note(_INLINE)
        reshaped = self._calls.fitted(message)
        if reshaped != message:
            note(_RESHAPED)
        return reshaped

    def start(self, conversations: Sequence[Conversation]) -> Callable[[], list[Rendered]]:
        """Begins the renderings that most conversations need."""
        if not (conversations and self._template.exists):
            return lambda: [{} for _ in conversations]
        wanted = []
        for conversation in conversations:
            cuts = []
            for at in conversation.replies[:REPLIES_AHEAD]:
                cuts += [(at, True), (at + 1, False)]  # the prompt, and the same with its reply
            wanted.append((conversation, cuts))
        return self._template.start(wanted)

    def replies(self, conversation: Conversation, ready: Rendered, note: Note) -> list[Reply] | None:
        """Finds the replies before the first that is far too long.

        The result is None if the template's prompt does not lead to one of them.
        """
        replies = list[Reply]()
        next_count = self._limit
        for at in conversation.replies:
            message = conversation.messages[at]
            prompt = self._rendered(conversation, at, True, ready)
            if self._is_far_too_long(prompt):
                break
            text = self._text_after(prompt, conversation, at, ready, note)
            if not text:
                return None
            if self._is_far_too_long(text):
                break
            if any(call["function"]["name"] not in text for call in message.get("tool_calls", ())):
                raise RecordError("the chat template leaves out tool calls, so this reply would train empty")
            replies.append(Reply(prompt, *self.endings.ended(text, message, note)))
            if len(prompt) > next_count and at != conversation.replies[-1]:
                if len(self._tokenizer.encode(prompt, parse_special=True)) > self._limit:
                    break
                next_count = 2 * len(prompt)
        return replies

    def untemplated(self, conversation: Conversation, has_headings: bool, note: Note) -> list[Reply]:
        """Makes the one reply of a prompt and its completion, with no chat template."""
        *asked, reply = conversation.messages
        texts = [message["content"] for message in asked]
        if has_headings:
            texts[-1] = f"### Instruction:\n{texts[-1]}\n\n### Response:\n"
        prompt = "\n\n".join(texts)
        text = reply["content"]
        if self._is_far_too_long(prompt) or self._is_far_too_long(text):
            return []
        return [Reply(prompt, *self.endings.ended(text, plain_reply(text), note))]

    def _is_far_too_long(self, text: str) -> bool:
        return is_far_too_long(self._tokenizer, text, self._limit + _UNTRAINED_TAIL, parse_special=True)

    def _rendered(self, conversation: Conversation, count: int, is_prompt: bool, ready: Rendered) -> str:
        if (count, is_prompt) in ready:
            return text_of(ready[count, is_prompt])
        messages = conversation.messages[:count]
        return self._template.render(messages, conversation.tools, is_prompt, conversation.variables)

    def _with_last(self, conversation: Conversation, at: int, last: Message) -> str:
        messages = [*conversation.messages[:at], last]
        return self._template.render(messages, conversation.tools, variables=conversation.variables)

    def _text_after(
        self, prompt: str, conversation: Conversation, at: int, ready: Rendered, note: Note
    ) -> str | None:
        message = conversation.messages[at]
        whole = self._rendered(conversation, at + 1, False, ready)
        reasoning = message.get("reasoning_content", "").strip()
        if whole.startswith(prompt) and not reasoning:
            return whole[len(prompt) :]
        if reasoning:
            bare = self._with_last(conversation, at, with_reasoning(message, ""))
            if whole.startswith(prompt) and whole != bare:
                return whole[len(prompt) :]
            whole = bare
        answer = self._answer_in(whole, self.thoughts.before_block(prompt), conversation, at)
        if answer is None:
            return None
        text = self.thoughts.reply_after(prompt, reasoning, answer, conversation.variables)
        if text != answer or self.thoughts.before_block(prompt) != prompt:
            note(_COMPOSED)
        return text

    def _answer_in(self, whole: str, header: str, conversation: Conversation, at: int) -> str | None:
        if whole.startswith(header):
            return whole[len(header) :]
        before, found, _ = self._with_last(conversation, at, plain_reply(ANSWER)).rpartition(ANSWER)
        anchor = header[-ANCHOR:]
        start = before.rfind(anchor) + len(anchor)
        # Some templates move the system turn to the last message, but reach a reply in the same way.
        is_adjacent = anchor in before and not self.thoughts.without_empty_block(before[start:]).strip()
        if not is_adjacent:  # others write no header after a tool's result, though their prompt has one
            start = len(before)
        is_reached = is_adjacent or anchor == self._usual_anchor
        return whole[start:] if found and is_reached and whole.startswith(before[:start]) else None

    @functools.cached_property
    def _usual_anchor(self) -> str:
        return self.thoughts.before_block(self._template.render([QUESTION], prompt=True))[-ANCHOR:]


@dataclass
class _Sequence:
    tokens: list[int]
    #: The start and stop of each reply with its end marker.
    spans: list[tuple[int, int]]
    trailer: list[int]


class ReplyEncoder:
    """Tokenizes a batch of replies, each after the very tokens that a server makes of its prompt."""

    def __init__(self, tokenizer: Tokenizer, replies: Sequence[Reply], parse_special: bool) -> None:
        self._tokenizer = tokenizer
        self._parse_special = parse_special
        texts = [text for reply in replies for text in (reply.prompt, reply.prompt + reply.text)]
        self._trailer = functools.cache(self._encode_trailer)
        self._encoded = dict(zip(texts, tokenizer.encode_many(texts, parse_special), strict=True))

    def _encode_trailer(self, stop: int, trailer: str) -> list[int]:
        if not trailer:
            return []
        tokens = self._tokenizer.encode(self._tokenizer.tokens[stop] + trailer, parse_special=True)
        return list(tokens[1:].tolist())

    def tokens(self, reply: Reply, note: Note) -> tuple[list[int], list[int]]:
        """Returns the tokens of a reply's prompt, and those of the prompt followed by the reply."""
        prompt = self._encoded[reply.prompt]
        whole = self._encoded[reply.prompt + reply.text]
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
        """Returns one conversation's sequences, and the number of its replies that fit `limit` inputs.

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


def unmarked(tokens: Array) -> Array:
    """Restores the tokens that are stored as ~token because they are only context."""
    return np.asarray(np.maximum(tokens, ~tokens))
