"""Finds the replies in a rendered conversation, for any template, by rendering it up to each of them.

A reply is what the template adds to the prompt that a server would send. No marker is searched for, so a
message that quotes one cannot mislead.
"""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from nbllm.datasets.records import Conversation, Message, RecordError
from nbllm.datasets.template import ChatTemplate
from nbllm.text.tokenizer import Tokenizer, shared_start

log = logging.getLogger(__name__)


@dataclass
class Transcript:
    text: str
    #: The start and stop of each reply with its end marker.
    spans: list[tuple[int, int]]


def _probe(content: str) -> Message:
    return {"role": "assistant", "content": content}


class ReplyFinder:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer

    @functools.cached_property
    def _trailer(self) -> str:
        """What follows a reply's end marker. The model has stopped by then, so it does not train."""
        try:
            text = self._template.render([{"role": "user", "content": "?"}, _probe("\ue000")], None)
        except RecordError:
            return ""
        ending = text.rpartition("\ue000")[2]
        end = self._tokenizer.end_of_first_marker(ending)
        if end is None:
            log.warning(
                "%s ends a reply with %r, which holds no control token of this vocabulary. "
                "The tuned model will need that text as a stop string.",
                self._template.name,
                ending[:60],
            )
        return ending[end:] if end else ""

    def _reply(self, conversation: Conversation, at: int) -> Transcript | None:
        """The served prompt and one reply. None if the template's prompt does not lead to that reply."""
        render = functools.partial(self._template.render, tools=conversation.tools)
        before, message = conversation.messages[:at], conversation.messages[at]
        prompt, whole = render(before, prompt=True), render([*before, message])
        if "tool_calls" in message:
            without = {key: value for key, value in message.items() if key != "tool_calls"}
            if whole == render([*before, without]):
                raise RecordError("the chat template leaves out tool calls, so this reply would train empty")
        if not whole.startswith(prompt):
            # Some templates move the system turn to the last message, but reach a reply in the same way.
            probes = [render([*before, _probe(letter)]) for letter in "AB"]
            header = probes[0][: shared_start(*probes)]
            start = header.rfind(prompt[-8:]) + len(prompt[-8:])
            if prompt[-8:] not in header or header[start:].strip() or not whole.startswith(header[:start]):
                return None
            whole = prompt + whole[start:]
        stop = len(whole.removesuffix(self._trailer))
        return Transcript(whole, [(len(prompt), stop)]) if stop > len(prompt) else None

    def _replies(self, conversation: Conversation, limit: int) -> Iterator[Transcript | None]:
        """Stops once the text is past `limit` tokens, as rendering every reply takes quadratic time."""
        next_count = limit
        for at in conversation.replies:
            yield (reply := self._reply(conversation, at))
            if reply and len(reply.text) > next_count:
                if len(self._tokenizer.encode(reply.text[: reply.spans[-1][0]], parse_special=True)) > limit:
                    return
                next_count = 2 * len(reply.text)

    def transcripts(self, conversation: Conversation, limit: int) -> list[Transcript] | None:
        """Replies share a transcript wherever a later rendering leaves the earlier ones as they were."""
        transcripts: list[Transcript] = []
        for reply in self._replies(conversation, limit):
            if reply is None:
                return None
            last = transcripts[-1] if transcripts else None
            if last and reply.text.startswith(last.text[: last.spans[-1][1]]):
                reply.spans = transcripts.pop().spans + reply.spans
            transcripts.append(reply)
        return transcripts
