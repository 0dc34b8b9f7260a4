"""Turns a prompt into the tokens that a server would send."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from nbllm.datasets.chat.template import ChatTemplate
from nbllm.datasets.notices import RecordError
from nbllm.datasets.read.messages import Message, turns_of
from nbllm.errors import NbllmError
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def turns_for(prompt: str | Sequence[Mapping[str, Any]], system: str | None) -> list[Message]:
    """A text is a user's turn. `system` goes first, unless there is a system turn already."""
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    try:
        turns = [
            each.message for each in turns_of(given, lambda x: log.log(x.level, "The prompt %s.", x.text))
        ]
    except RecordError as error:
        raise NbllmError(f"The prompt cannot be used: {error}.") from None
    if system is None or any(turn["role"] == "system" for turn in turns):
        return turns
    return [{"role": "system", "content": system}, *turns]


def as_chat(turns: list[Message], template: ChatTemplate) -> str | None:
    """Renders the turns as a prompt that awaits a reply. Gives None if there is no template."""
    try:
        return template.render(turns, None, prompt=True) if template.exists else None
    except RecordError as error:
        raise NbllmError(f"The prompt cannot be used: {error}.") from None


def prompt_tokens(text: str, tokenizer: Tokenizer, parse_special: bool) -> list[int]:
    try:
        tokens: list[int] = tokenizer.encode(text, parse_special).tolist()
    except UnicodeError:
        raise NbllmError("The prompt is not valid UTF-8.") from None
    first = tokenizer.bos if tokens else tokenizer.named_id("bos")
    if first is None and not tokens:
        raise NbllmError("The prompt is empty, and this model has no token to begin a text with.")
    return tokens if first is None or tokens[:1] == [first] else [first, *tokens]
