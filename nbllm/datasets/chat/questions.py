"""Records as questions: the prompt that a server would send for the last reply, and the reply expected."""

import bisect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbllm.datasets.chat.replies import unmarked
from nbllm.datasets.chat.samples import Sample, SampleReader
from nbllm.datasets.notices import Tally
from nbllm.datasets.read.files import DataFile
from nbllm.datasets.read.messages import ANSWER, Message, is_turn, split_reasoning
from nbllm.datasets.read.values import parsed, plain_name
from nbllm.text.tokenizer import Tokenizer

_LAST_TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])\s*\Z")
#: The first of these fields that a record has is its prompt. TRL looks only at the first.
_PROMPT_FIELDS = ("prompt", "messages", "conversations", "conversation", "instruction", "question", "input")


@dataclass(frozen=True, kw_only=True)
class Question:
    origin: str
    record: dict[str, Any]
    #: The turns before the reply, and what else the template got.
    messages: list[Message]
    tools: list[Any] | None = None
    #: The record has its prompt as a list of turns.
    is_conversational: bool = False
    prompt: list[int] = field(default_factory=list)
    #: None if the record has only a prompt.
    expected: str | None
    #: The expected reply calls tools, so it has the template's markup.
    has_calls: bool = False
    #: The tokens of the reply as it would train, with its reasoning and its end marker.
    reply_tokens: int = 0
    #: What the template puts between the prompt, or the reasoning, and the answer.
    lead: str = ""
    #: The tags of a thought block. The first is empty if the prompt opens one, and the second if the
    #: template has none.
    thought_start: str = "<think>"
    thought_end: str = ""

    @property
    def text(self) -> str:
        """Returns the last turn, without the template's markup."""
        return str(self.messages[-1]["content"] or "") if self.messages else ""

    def ends_in_thought(self, tokens: Sequence[int], tokenizer: Tokenizer) -> bool:
        text = tokenizer.decode(tokens, with_markers=True).lstrip()
        return text.startswith(self.thought_start) and (self.thought_end or "</think>") not in text

    def thought_length(self, tokens: Sequence[int], tokenizer: Tokenizer) -> int:
        """Counts the tokens up to the end of a thought block, if one has ended."""

        def has_ended(count: int) -> bool:
            return (self.thought_end or "</think>") in tokenizer.decode(tokens[:count], with_markers=True)

        return bisect.bisect_left(range(len(tokens)), True, key=has_ended) if has_ended(len(tokens)) else 0

    def written_in(self, tokens: Sequence[int], tokenizer: Tokenizer) -> str:
        """Decodes what follows the reasoning, with its markup but without an end marker."""
        answer = tokens[self.thought_length(tokens, tokenizer) :]
        kept = [token for token in answer if token not in tokenizer.end_ids]
        return tokenizer.decode(kept, with_markers=True).strip()

    def answer_in(self, tokens: Sequence[int], tokenizer: Tokenizer) -> str:
        """Decodes what a model has written, without its reasoning and the template's markup."""
        text = tokenizer.decode(tokens, with_markers=True)
        tag = _LAST_TAG.search(self.lead)
        for end in filter(None, (self.thought_end, tag and tag[1])):
            text = text.rpartition(end)[2]
        for token in tokenizer.special.control.intersection(tokens):
            text = text.replace(tokenizer.special.spellings[token], "")
        return split_reasoning(text.removeprefix(self.lead))[1].strip()


def _has_turns_for_prompt(record: Mapping[str, Any], given: Mapping[str, str]) -> bool:
    """`given` has the names from --field."""
    values = {plain_name(key): value for key, value in record.items()}
    names = [*(plain_name(given[name]) for name in _PROMPT_FIELDS if name in given), *_PROMPT_FIELDS]
    prompt = next((values[name] for name in names if name in values), None)
    if isinstance(prompt, str) and prompt.startswith("[{"):  # a table's cell
        prompt = parsed(prompt)
    return isinstance(prompt, list) and bool(prompt) and is_turn(prompt[0])


def question_of(sample: Sample, reader: SampleReader) -> Question:
    last = sample.last_reply
    assert last
    message = last.conversation.messages[last.at]
    rendered = last.reply.text
    thoughts = reader.finder.thoughts
    thought_end = thoughts.closing_tag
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
        has_calls=bool(message.get("tool_calls")),
        reply_tokens=last.tokens,
        lead=lead,
        thought_start="" if thoughts.is_open_after(last.reply.prompt) else thoughts.opening_tag,
        thought_end=thought_end,
        is_conversational=_has_turns_for_prompt(record, reader.settings.fields),
        record=record,
    )


def read_questions(reader: SampleReader, files: Sequence[DataFile], tally: Tally) -> list[Question]:
    return [question_of(each, reader) for each in reader.read(files, tally) if each.last_reply]
