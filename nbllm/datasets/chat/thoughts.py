"""A template's form for reasoning: the block that holds it, and the variable that turns it on.

Many templates write a reply differently as history than a model writes it after the prompt. They drop the
thought block that the prompt opens, or never write reasoning at all. Such a reply is put together here.
"""

import functools
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from nbllm.datasets.chat.probes import QUESTION, THOUGHT
from nbllm.datasets.chat.template import ChatTemplate
from nbllm.datasets.notices import RecordError, Tally
from nbllm.datasets.read.files import DataFile
from nbllm.datasets.read.layouts import format_of, records_of
from nbllm.datasets.read.messages import ANSWER, Conversation, Message, plain_reply, with_reasoning
from nbllm.datasets.read.pairs import main_content
from nbllm.settings import TextSettings


class Block(NamedTuple):
    """The tags around a thought block, each with the white space that its models put around it."""

    opening: str
    closing: str


_THINK = Block("<think>\n", "\n</think>\n\n")
_CHANNEL = Block("<|channel>thought\n", "\n<channel|>")
_BLOCKS = (
    Block("<seed:think>", "</seed:think>\n"),
    _THINK,
    _CHANNEL,
    Block("[THINK]", "[/THINK]"),
    Block("<|START_THINKING|>", "<|END_THINKING|>"),
    Block("<|inner_prefix|>", "<|inner_suffix|>"),
    Block("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n"),
)
_SWITCHES = ("enable_thinking", "thinking")


class Thoughts:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        known = (block for block in _BLOCKS if all(tag.strip() in template.source for tag in block))
        self._block = next(known, None)
        block = self._block or _THINK
        opening = re.escape(block.opening.strip())
        closing = re.escape(block.closing.strip())
        self._prompt_ending = re.compile(rf"(?:{opening}\s*)?(?P<closed>{closing}\s*)?\Z")
        self._empty_block = re.compile(rf"\s*(?:{opening}\s*)?{closing}")
        self._switch = functools.lru_cache(maxsize=64)(self._find_switch)

    def _probe(self, reply: Message, variables: Mapping[str, Any] | None = None) -> str:
        with suppress(RecordError):
            return self._template.render([QUESTION, reply], variables=variables)
        return ""

    @functools.cached_property
    def _own_closing(self) -> str | None:
        """Finds what the template writes between a reply's reasoning and its answer, if it writes both."""
        reply = with_reasoning(plain_reply(ANSWER), THOUGHT)
        text = self._probe(reply, dict.fromkeys(_SWITCHES, True))
        found = re.search(f"{THOUGHT}(.*){ANSWER}", text, re.DOTALL)
        return found[1] if found else None

    @functools.cached_property
    def leaves_inline(self) -> bool:
        """Tells whether a thought block at the start of a reply trains just as the data has it."""
        if self._own_closing is not None:
            return False
        if self._block is not _THINK:
            return self._block is None
        text = self._probe(plain_reply(f"<think>{THOUGHT}</think>{ANSWER}"))
        before, kept, _ = text.partition(f"<think>{THOUGHT}")
        prompt = self._template.render([QUESTION], prompt=True) if kept else ""
        return bool(kept) and not self._ending_of(before)[0] and not self._ending_of(prompt)[0]

    def _find_switch(self, variables: str) -> str | None:
        given = json.loads(variables)
        with suppress(RecordError):
            usual = self._template.render([QUESTION], prompt=True, variables=given)
            for name in filter(self._template.mentions, _SWITCHES):
                if self._template.render([QUESTION], prompt=True, variables=given | {name: True}) != usual:
                    return name
        return None

    def switch(self, variables: Mapping[str, Any]) -> str | None:
        """Names the template variable that would turn thinking on, if it is off."""
        return self._switch(json.dumps(dict(variables), default=str))

    def _ending_of(self, prompt: str) -> tuple[str, bool]:
        """Returns the part of a thought block that ends a prompt, and whether it closes the block."""
        found = self._block and self._prompt_ending.search(prompt, max(0, len(prompt) - 100))
        return (found[0], bool(found["closed"])) if found else ("", False)

    def is_open_after(self, prompt: str) -> bool:
        ending, is_closed = self._ending_of(prompt)
        return bool(ending) and not is_closed

    @property
    def opening_tag(self) -> str:
        return (self._block or _THINK).opening.strip()

    @property
    def closing_tag(self) -> str:
        return self._block.closing.strip() if self._block else ""

    @property
    def is_known_to_servers(self) -> bool:
        """llama-server turns thinking off for a template in which it finds no thought block."""
        return self._block in (_THINK, _CHANNEL)

    def before_block(self, prompt: str) -> str:
        return prompt.removesuffix(self._ending_of(prompt)[0])

    def without_empty_block(self, answer: str) -> str:
        found = self._block and self._empty_block.match(answer)
        return answer[found.end() :] if found else answer

    def reply_after(self, prompt: str, reasoning: str, answer: str, variables: Mapping[str, Any]) -> str:
        """Composes the text after a prompt. `answer` is the reply as rendered without its reasoning."""
        ending, is_closed = self._ending_of(prompt)
        if self._block is None or not (ending or reasoning):
            return answer
        if is_closed:
            return self.without_empty_block(answer).removeprefix(ending[len(ending.rstrip()) :])
        if not ending and self.switch(variables):
            return answer
        opening, closing = self._block
        if ending:  # a prompt that puts no line end after its tag has none around the other
            opening = ""
            closing = closing if ending[-1].isspace() else closing.strip()
        answer = self.without_empty_block(answer).lstrip("\n")
        return opening + reasoning + (self._own_closing or closing) + answer


def has_reasoning(file: DataFile, settings: TextSettings) -> bool:
    """Tells whether any reply in a file has reasoning, as a field or as a thought block."""
    schema, records = records_of(file, format_of(file, settings), settings, Tally())
    for _, record in records:
        if isinstance(record, RecordError):
            continue
        try:
            content = main_content(schema.read(record, lambda _: None)[1])
        except RecordError:
            continue
        if isinstance(content, Conversation):
            replies = (message for message in content.messages if message["role"] == "assistant")
            if any(reply.get("reasoning_content") or "</think>" in reply["content"] for reply in replies):
                return True
    return False
