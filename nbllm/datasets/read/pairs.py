"""Reads preference records: pairs of a chosen and a rejected reply, and replies labelled true or false.

A pair's prompt may stand apart, within both replies, or in both places.
"""

import itertools
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nbllm.datasets.notices import Note, Notice, RecordError, reinterpreted
from nbllm.datasets.read.messages import Conversation, Turn, plain_reply, turns_in
from nbllm.datasets.read.values import Fields, as_flag, is_empty, plain_name
from nbllm.errors import NbllmError
from nbllm.settings import TextSettings

PAIR_FIELDS: dict[str, tuple[str, ...]] = {
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
}
SAME_REPLIES = "its chosen and rejected replies are the same"
_LABEL_FIELDS = ("label", "kto_tag")
#: Other ways to write a label. They count only where a label is needed, as elsewhere they may be classes.
_GOOD = re.compile(r"\+?1(\.0*)?|y|yes|good|desirable")
_BAD = re.compile(r"(0|-1)(\.0*)?|n|no|bad|undesirable")
#: Beside a rejected_response, the record's own reply is the chosen one.
_OWN_REPLIES = ("messages", "conversations", "completion", "response", "output", "answer")
_ONLY_CHOSEN = "has a chosen and a rejected reply, and only the chosen one is used"
_LAST_LABELLED = Notice("has several replies, and its label is taken to be about the last", logging.INFO)
_LABELLED_FALSE = reinterpreted(
    "is labelled false and left out; only the rows that are labelled true train", logging.WARNING
)


@dataclass(frozen=True)
class Pair:
    """A preferred reply and a worse one, to the same prompt."""

    chosen: Conversation
    rejected: Conversation
    #: The record has two whole texts, to which no chat template is applied.
    is_plain_text: bool = False

    @property
    def sides(self) -> tuple[Conversation, Conversation]:
        return self.chosen, self.rejected


@dataclass(frozen=True)
class Labelled:
    """A reply that is marked as good or as bad."""

    conversation: Conversation
    is_good: bool


type Record = str | Conversation | Pair | Labelled
#: Makes a conversation from the turns of a prompt and those after it, with the record's other fields.
type Assemble = Callable[[list[Turn], list[Turn]], Conversation]


class PairReader:
    """Reads pairs and labels in the way that the job's objective needs them."""

    def __init__(self, settings: TextSettings, given: Mapping[str, tuple[str, ...]]) -> None:
        """`given` has the names from --field."""
        self._record_kind = settings.record_kind
        #: The job learns from preferences, so every record must state one.
        self.is_required = settings.record_kind in ("pairs", "labels")
        #: --field completion=chosen asks for the good replies of pairs.
        self.wants_one_side = ("chosen",) in (given.get("completion"), given.get("output"))
        #: The names that each side may have in the data.
        self.names = {side: given.get(side, usual) for side, usual in PAIR_FIELDS.items()}
        self._bad_numbers = set[float]()

    def with_usual_names(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        """Gives a pair's sides the names chosen and rejected."""
        keys = {plain_name(key): key for key in record}
        found = {
            side: next((keys[x] for x in names if x in keys), None) for side, names in self.names.items()
        }
        if found["chosen"] is None and found["rejected"] not in (None, keys.get("rejected")):
            if self._record_kind is None or is_empty(record[found["rejected"] or ""]):
                return record
            found["chosen"] = next((keys[name] for name in _OWN_REPLIES if name in keys), None)
        renamed = {key: side for side, key in found.items() if key is not None}
        if len(renamed) < 2:
            return record
        others = {key: value for key, value in record.items() if key not in renamed}
        return others | {side: record[key] for key, side in renamed.items()}

    def require_both_sides(self, fields: Fields) -> None:
        missing = [name for name in PAIR_FIELDS if name not in fields]
        if self.is_required and len(missing) == 1:
            raise RecordError(f"it has no {missing[0]} reply")

    def read(self, prompt: list[Turn], fields: Fields, assemble: Assemble, note: Note) -> Pair | Conversation:
        """Reads a pair, or only its chosen reply if the job has no use for the other."""
        chosen = turns_in(fields.take("chosen"), "assistant", "chosen", note)
        if self.wants_one_side or self._record_kind is None:
            note(reinterpreted(_ONLY_CHOSEN, logging.INFO if self.wants_one_side else logging.WARNING))
            is_whole_text = not prompt and len(chosen) == 1 and not _is_whole_conversation(chosen)
            if not is_whole_text:  # the prompt of two whole texts is where they agree
                fields.take("rejected")
                return assemble(*_prompt_and_reply(prompt, chosen, note))
        rejected = turns_in(fields.take("rejected"), "assistant", "rejected", note)
        sides = _sides_of(prompt, chosen, rejected, note)
        context = assemble(sides.prompt, [])
        return Pair(
            _answered(context, sides.chosen, "chosen"),
            _answered(context, sides.rejected, "rejected"),
            sides.is_plain_text,
        )

    def _is_good(self, label: str) -> bool | None:
        if not _BAD.fullmatch(label):
            return True if _GOOD.fullmatch(label) else None
        if not label.isalpha():
            self._bad_numbers.add(float(label))
        if len(self._bad_numbers) > 1:
            raise RecordError(
                "the data has both 0 and -1 for labels, so one may not mean bad. Use true and false"
            )
        return False

    def with_label(self, conversation: Conversation, fields: Fields) -> Conversation | Labelled:
        """Attaches the record's label, if it has one of true or false."""
        for name in _LABEL_FIELDS:
            label = fields.peek(name)
            is_good = as_flag(label)
            if is_good is None and self.is_required:
                is_good = self._is_good(str(label).strip().lower())
            if is_good is not None:
                fields.take(name)
                return Labelled(conversation, is_good)
        return conversation

    def checked(self, content: Record, note: Note) -> Record:
        """Refuses a record that states no preference, if the job needs one."""
        if not self.is_required or isinstance(content, Pair):
            return content
        if self._record_kind == "pairs":
            suggestion = " (--objective kto trains on labelled rows)" if isinstance(content, Labelled) else ""
            raise RecordError(f"it is no pair of a chosen and a rejected reply{suggestion}")
        if not isinstance(content, Labelled):
            raise RecordError(
                "it has no label of true or false, and is no pair of a chosen and a rejected reply"
            )
        replies = content.conversation.replies
        if len(replies) > 1:
            note(_LAST_LABELLED)
        return replace(content, conversation=replace(content.conversation, replies=replies[-1:]))

    def admits(self, content: Record, origin: str, note: Note) -> bool:
        """Tells whether the job uses a record. A pair among supervised records stops the job."""
        if isinstance(content, Pair) and self._record_kind == "plain":
            raise NbllmError(
                f"{origin} is a preference pair, and the data does not begin with one. Give "
                "--objective dpo if it is all pairs, or --objective sft to use the chosen replies alone."
            )
        if isinstance(content, Labelled) and not content.is_good and self._record_kind != "labels":
            note(_LABELLED_FALSE)
            return False
        return True


def main_content(content: Record) -> str | Conversation:
    """Returns a record's document or conversation, which for a pair is the one with the chosen reply."""
    if isinstance(content, Pair):
        return content.chosen
    return content.conversation if isinstance(content, Labelled) else content


class _Sides(NamedTuple):
    prompt: list[Turn]
    chosen: list[Turn]
    rejected: list[Turn]
    is_plain_text: bool = False


def _answered(context: Conversation, side: list[Turn], name: str) -> Conversation:
    replies = [len(context.messages) + at for at, turn in enumerate(side) if turn.is_reply]
    if not replies:
        raise RecordError(f"its {name} reply is empty")
    messages = context.messages + [turn.message for turn in side]
    return replace(context, messages=messages, replies=replies)


def _is_whole_conversation(side: list[Turn]) -> bool:
    return bool(side[0].message["role"] != "assistant")


def _has_text(turns: list[Turn]) -> bool:
    return any(turn.message["content"].strip() for turn in turns)


def _prompt_and_reply(prompt: list[Turn], reply: list[Turn], note: Note) -> tuple[list[Turn], list[Turn]]:
    """Parts the two where a reply comes as a whole conversation, which repeats the prompt."""
    if not _is_whole_conversation(reply):
        return prompt, reply
    repeated = [turn.message["content"] for turn in reply]
    if any(turn.message["content"] not in ("", *repeated) for turn in prompt):
        note(Notice("has a prompt that is not used, as its chosen reply is a conversation with another"))
    return reply[:-1], reply[-1:]


def _sides_of_texts(chosen: str, rejected: str) -> _Sides:
    """Takes the common prefix for the prompt, as TRL does. A space at its end goes with the replies."""
    alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False))
    prompt = "".join(letter for letter, _ in alike).removesuffix(" ")
    if not prompt.strip():
        raise RecordError("it has no prompt, and its two texts do not begin alike")
    return _Sides(
        prompt=[Turn({"role": "user", "content": prompt})],
        chosen=[Turn(plain_reply(chosen.removeprefix(prompt)))],
        rejected=[Turn(plain_reply(rejected.removeprefix(prompt)))],
        is_plain_text=True,
    )


def _sides_of_conversations(chosen: list[Turn], rejected: list[Turn]) -> _Sides:
    are_equal = [ours.message == theirs.message for ours, theirs in zip(chosen, rejected, strict=False)]
    shared = [*are_equal, False].index(False)
    rests = chosen[shared:], rejected[shared:]
    if not all(rests) or any(map(_is_whole_conversation, rests)):
        raise RecordError("its chosen and rejected conversations are not two replies to the same turns")
    return _Sides(chosen[:shared], *rests)


def _sides_of(prompt: list[Turn], chosen: list[Turn], rejected: list[Turn], note: Note) -> _Sides:
    for name, side in (("chosen", chosen), ("rejected", rejected)):
        if not (_has_text(side) or "tool_calls" in side[-1].message):
            raise RecordError(f"its {name} reply is empty")
    if chosen == rejected:
        raise RecordError(SAME_REPLIES)
    if _is_whole_conversation(chosen) and _is_whole_conversation(rejected):
        _prompt_and_reply(prompt, chosen, note)  # for its notice
        return _sides_of_conversations(chosen, rejected)
    prompt, chosen = _prompt_and_reply(prompt, chosen, note)
    prompt, rejected = _prompt_and_reply(prompt, rejected, note)
    if prompt and prompt[-1].message == chosen[-1].message:  # it is the chosen conversation, whole
        prompt = prompt[:-1]
    if _has_text(prompt):
        return _Sides(prompt, chosen, rejected)
    if prompt or len(chosen) + len(rejected) > 2:
        raise RecordError("its prompt is empty")
    return _sides_of_texts(chosen[0].message["content"], rejected[0].message["content"])
