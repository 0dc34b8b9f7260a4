"""Finds the prompt of a preference pair, which may stand apart, within both replies, or in both places."""

import os
from typing import NamedTuple

from nbllm.datasets.notices import Note, Notice, RecordError
from nbllm.datasets.read.messages import Turn


class Sides(NamedTuple):
    prompt: list[Turn]
    chosen: list[Turn]
    rejected: list[Turn]
    is_plain_text: bool = False


def _is_whole_conversation(side: list[Turn]) -> bool:
    return bool(side[0].message["role"] != "assistant")


def _has_text(turns: list[Turn]) -> bool:
    return any(turn.message["content"].strip() for turn in turns)


def prompt_once(prompt: list[Turn], reply: list[Turn], note: Note) -> tuple[list[Turn], list[Turn]]:
    """A pair's reply may come as a whole conversation, which then repeats the prompt."""
    if not _is_whole_conversation(reply):
        return prompt, reply
    repeated = [turn.message["content"] for turn in reply]
    if any(turn.message["content"] not in ("", *repeated) for turn in prompt):
        note(Notice("has a prompt that is not used, as its chosen reply is a conversation with another"))
    return reply[:-1], reply[-1:]


def _of_two_texts(chosen: str, rejected: str) -> Sides:
    """As in TRL, the prompt is what they begin with, and a space at its end goes with the replies."""
    prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071  (these are no paths)
    if not prompt.strip():
        raise RecordError("it has no prompt, and its two texts do not begin alike")
    replies = ([Turn({"role": "assistant", "content": x.removeprefix(prompt)})] for x in (chosen, rejected))
    return Sides(
        [Turn({"role": "user", "content": prompt})], next(replies), next(replies), is_plain_text=True
    )


def _of_two_conversations(chosen: list[Turn], rejected: list[Turn]) -> Sides:
    are_equal = [ours.message == theirs.message for ours, theirs in zip(chosen, rejected, strict=False)]
    shared = [*are_equal, False].index(False)
    sides = chosen[shared:], rejected[shared:]
    if not all(sides) or any(map(_is_whole_conversation, sides)):
        raise RecordError("its chosen and rejected conversations are not two replies to the same turns")
    return Sides(chosen[:shared], *sides)


def sides_of(prompt: list[Turn], chosen: list[Turn], rejected: list[Turn], note: Note) -> Sides:
    for name, side in (("chosen", chosen), ("rejected", rejected)):
        if not (_has_text(side) or "tool_calls" in side[-1].message):
            raise RecordError(f"its {name} reply is empty")
    if chosen == rejected:
        raise RecordError("its chosen and rejected replies are the same")
    if _is_whole_conversation(chosen) and _is_whole_conversation(rejected):
        prompt_once(prompt, chosen, note)  # for its notice
        return _of_two_conversations(chosen, rejected)
    prompt, chosen = prompt_once(prompt, chosen, note)
    prompt, rejected = prompt_once(prompt, rejected, note)
    if prompt and prompt[-1].message == chosen[-1].message:  # it is the chosen conversation, whole
        prompt = prompt[:-1]
    if _has_text(prompt):
        return Sides(prompt, chosen, rejected)
    if prompt or len(chosen) + len(rejected) > 2:
        raise RecordError("its prompt is empty")
    return _of_two_texts(chosen[0].message["content"], rejected[0].message["content"])
