"""Records as questions: the prompt that a server would send for the last reply, and the reply expected."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbllm.datasets.chat.replies import unmarked
from nbllm.datasets.chat.samples import Sample, SampleReader
from nbllm.datasets.notices import Tally
from nbllm.datasets.read.files import DataFile
from nbllm.datasets.read.messages import ANSWER, Message, is_turn, split_reasoning
from nbllm.text.tokenizer import Tokenizer

_LAST_TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])\s*\Z")


@dataclass(frozen=True)
class Question:
    origin: str
    #: The turns before the reply, and what else the template got.
    messages: list[Message]
    tools: list[Any] | None
    prompt: list[int]
    #: None if the record has only a prompt.
    expected: str | None
    #: The tokens of the reply as it would train, with its reasoning and its end marker.
    reply_tokens: int
    #: What the template puts between the prompt, or the reasoning, and the answer.
    lead: str
    #: The tag that closes a thought block in this template, if it has one.
    thought_end: str
    record: dict[str, Any]

    @property
    def text(self) -> str:
        """Returns the last turn, without the template's markup."""
        return str(self.messages[-1]["content"] or "") if self.messages else ""

    @property
    def is_conversational(self) -> bool:
        """Tells whether the record has its prompt as a list of turns."""
        return any(isinstance(x, list) and x and is_turn(x[0]) for x in self.record.values())

    def answer_in(self, tokens: Sequence[int], tokenizer: Tokenizer) -> str:
        """Decodes what a model has written, without its reasoning and the template's markup."""
        text = tokenizer.decode(tokens, with_markers=True)
        tag = _LAST_TAG.search(self.lead)
        for end in filter(None, (self.thought_end, tag and tag[1])):
            text = text.rpartition(end)[2]
        for token in tokenizer.special.control.intersection(tokens):
            text = text.replace(tokenizer.special.spellings[token], "")
        return split_reasoning(text.removeprefix(self.lead))[1].strip()


def question_of(sample: Sample, reader: SampleReader) -> Question:
    last = sample.last_reply
    assert last
    message = last.conversation.messages[last.at]
    rendered = last.reply.text
    thought_end = reader.finder.thoughts.closing_tag
    expected = split_reasoning(message["content"] or "")[1].strip()
    if expected and expected in rendered and "tool_calls" not in message:
        reasoning = message.get("reasoning_content", "").strip()
        before = rendered.rpartition(expected)[0]
        lead = before.rpartition(reasoning or ANSWER)[2]
    else:  # the reply can only be expected as the template writes it
        expected = (rendered.rpartition(thought_end)[2] if thought_end else rendered).strip()
        lead = ""
    record = last.record
    if not isinstance(record, dict):
        record = {"prompt" if isinstance(record, str) else "messages": record}
    tokens = unmarked(np.concatenate(list(sample.sequences[-1])))
    return Question(
        origin=sample.origin,
        messages=last.conversation.messages[: last.at],
        tools=last.conversation.tools,
        prompt=tokens[: last.prompt_tokens].tolist(),
        expected=None if expected == ANSWER else expected,
        reply_tokens=last.tokens,
        lead=lead,
        thought_end=thought_end,
        record=record,
    )


def read_questions(reader: SampleReader, files: Sequence[DataFile], tally: Tally) -> list[Question]:
    return [question_of(each, reader) for each in reader.read(files, tally) if each.last_reply]
