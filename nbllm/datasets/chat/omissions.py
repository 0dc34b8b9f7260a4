"""Finds the parts of a conversation that its rendering leaves out.

A part is looked for in the rendered text, and that misses a short one that also occurs elsewhere. So each
shape of conversation is rendered once more, with a unique marker for every part.
"""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nbllm.datasets.chat.replies import Reply
from nbllm.datasets.chat.template import ChatTemplate
from nbllm.datasets.chat.thoughts import Thoughts
from nbllm.datasets.notices import Notice, RecordError
from nbllm.datasets.read.messages import REASONING_KEYS, Conversation, Message, with_reasoning
from nbllm.datasets.read.values import is_empty, unused_fields

#: Gets a part's description and its text, and gives the text to put in its place.
type Change = Callable[[str, str], str]

MOST_SHAPES = 1024
_TURNS = {
    "system": "a system turn",
    "user": "a user's turn",
    "assistant": "the text of an assistant's turn",
    "tool": "a tool's result",
}
_REASONING = "reasoning"
_ID = "the id of a tool call"
_TOOL_NAME = "the name on a tool's result"
_KNOWN_KEYS = {"role", "content", "tool_calls", *REASONING_KEYS}
_TRAILING = Notice("has turns after its last reply that trains, which are left out")


def _changed_call(call: Message, change: Change) -> Message:
    name = call["function"]["name"]
    arguments = call["function"]["arguments"]
    if isinstance(arguments, dict):
        part = "an argument of a tool call"
        arguments = {key: change(part, x) if isinstance(x, str) else x for key, x in arguments.items()}
    call = call | {"function": {"name": change("a tool call", name), "arguments": arguments}}
    return call | {"id": change(_ID, call["id"])} if isinstance(call.get("id"), str) else call


def _changed_message(message: Message, change: Change) -> Message:
    role = message["role"]
    content = message["content"]
    changed = message | {"content": content and change(_TURNS[role], content)}
    if len(message) == 2:
        return changed
    if isinstance(reasoning := message.get("reasoning_content"), str):
        changed = with_reasoning(changed, change(_REASONING, reasoning))
    if role == "assistant" and "tool_calls" in message:
        changed["tool_calls"] = [_changed_call(call, change) for call in message["tool_calls"]]
    links = {"tool_call_id": _ID, "name": _TOOL_NAME} if role == "tool" else {}
    for key in _other_keys(message):
        if isinstance(message[key], str):
            changed[key] = change(links.get(key, f"the field {key[:60]!r} in a turn"), message[key])
    return changed


def _other_keys(message: Message) -> list[str]:
    known = _KNOWN_KEYS if message["role"] == "assistant" else ("role", "content")
    return [key for key, value in message.items() if key not in known and not is_empty(value)]


def _changed_tool(tool: Any, change: Change) -> Any:
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        change("tools", json.dumps(tool, ensure_ascii=False, default=str))
        return tool
    text = str(function.get("description") or function.get("name"))
    return tool | {"function": function | {"description": change("tools", text)}}


def _changed(conversation: Conversation, change: Change) -> tuple[list[Message], list[Any] | None]:
    messages = [_changed_message(message, change) for message in conversation.messages]
    tools = conversation.tools and [_changed_tool(tool, change) for tool in conversation.tools]
    return messages, tools


def _occurs(part: str, text: str) -> bool:
    """Tells whether all the words of a part are in a text, since a template may escape or lay them out."""
    if part.strip() in text:
        return True
    words = set(re.findall(r"\w+", part)) - set(re.findall(r"\w+", text))
    return all(word in text or json.dumps(word)[1:-1] in text for word in words)


def _text_of(replies: list[Reply]) -> str:
    return "\n".join(reply.prompt + reply.text for reply in reversed(replies))


class Omissions:
    def __init__(self, template: ChatTemplate, thoughts: Thoughts) -> None:
        self._template = template
        self._thoughts = thoughts
        self._by_shape: dict[object, list[str]] = {}

    def of(
        self,
        conversation: Conversation,
        replies: list[Reply],
        find_replies: Callable[[Conversation], list[Reply] | None],
    ) -> Iterator[Notice]:
        """Yields a notice for each part that the template leaves out.

        `replies` are the replies that train. The turns of any later ones have been counted as cut.
        """
        last = conversation.replies[len(replies) - 1]
        if last < len(conversation.messages) - 1:
            if last == conversation.replies[-1]:
                yield _TRAILING
            kept = conversation.replies[: len(replies)]
            conversation = replace(conversation, messages=conversation.messages[: last + 1], replies=kept)
        parts: list[tuple[str, str]] = []

        def collect(description: str, text: str) -> str:
            parts.append((description, text))
            return text

        _changed(conversation, collect)
        text = _text_of(replies)
        missing = [description for description, part in parts if not _occurs(part, text)]
        roles = [message["role"] for message in conversation.messages]
        descriptions = [description for description, _ in parts]
        shape = (*roles, *conversation.replies, *descriptions, str(conversation.variables))
        if shape not in self._by_shape:
            if len(self._by_shape) == MOST_SHAPES:
                self._by_shape.clear()
            self._by_shape[shape] = _missing_markers(conversation, find_replies)
        for description in dict.fromkeys(missing + self._by_shape[shape]):
            yield self._notice(description, conversation)
        yield from self._never_read(conversation)

    def _notice(self, description: str, conversation: Conversation) -> Notice:
        if not self._template.exists:
            return Notice(f"has {description}, which cannot train without a chat template")
        text = f"has {description}, which the chat template leaves out"
        if description == _REASONING and (switch := self._thoughts.switch(conversation.variables)):
            text += f". To train it, give --chat-template-kwargs '{json.dumps({switch: True})}'"
        return Notice(text, logging.INFO if description in (_ID, _TOOL_NAME) else logging.WARNING)

    def _never_read(self, conversation: Conversation) -> Iterator[Notice]:
        """Notes the values that are not text and that the template never names, as they leave no trace."""
        turns = (message for message in conversation.messages if len(message) > 2)
        keys = [key for turn in turns for key in _other_keys(turn) if not isinstance(turn[key], str)]
        for names, owner in (keys, " in a turn"), (conversation.variables, " in chat_template_kwargs"):
            if unread := [name for name in dict.fromkeys(names) if not self._template.mentions(name)]:
                yield unused_fields(unread, owner)


def _missing_markers(
    conversation: Conversation, find_replies: Callable[[Conversation], list[Reply] | None]
) -> list[str]:
    """Describes the parts that the template leaves out of every conversation of this shape."""
    descriptions: dict[str, str] = {}
    ids: dict[str, str] = {}

    def mark(description: str, text: str) -> str:
        marker = f"zq{len(descriptions):06d}q"  # Mistral wants an id of nine characters
        if description == _ID:  # a result must still match its call
            marker = ids.setdefault(text, marker)
        descriptions[marker] = description
        return marker

    messages, tools = _changed(conversation, mark)
    with suppress(RecordError):
        replies = find_replies(replace(conversation, messages=messages, tools=tools)) or []
        if len(replies) == len(conversation.replies):
            found = set(re.findall(r"zq\d{6}q", _text_of(replies)))
            return [description for marker, description in descriptions.items() if marker not in found]
    return []
