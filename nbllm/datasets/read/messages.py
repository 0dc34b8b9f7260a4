"""Brings the turns and tools of every known dialect into the one form that chat templates expect."""

import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbllm.datasets.notices import Note, RecordError, reinterpreted
from nbllm.datasets.read.values import (
    Fields,
    as_flag,
    as_list,
    as_text,
    parsed,
    plain_name,
    text_and_reasoning,
)

type Message = dict[str, Any]

#: A private-use character that stands for a reply which is still to be written.
ANSWER = "\ue001"
#: Each template reads one of these, so a reply with reasoning has them all.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLE_NAMES = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt chatgpt bot model function_call",
    "tool": "tool function observation function_response ipython",
}
_ROLES = {alias: role for role, aliases in _ROLE_NAMES.items() for alias in aliases.split()}
_TRAINING_FLAGS = ("weight", "train", "training", "loss", "label")
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_FLAGGED = reinterpreted("has a reply that is marked not to train, and is only context")
_LEGACY_CALL = reinterpreted("has a function_call, which is read as a tool call")
_BARE_TOOLS = reinterpreted("has tools that are bare schemas, which are wrapped as functions")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    #: The indices of the messages that train.
    replies: list[int]
    tools: list[Any] | None = None
    #: The record's own variables for the template.
    variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def awaits_reply(self) -> bool:
        return bool(self.messages) and self.messages[-1]["content"] == ANSWER


class Turn(NamedTuple):
    message: Message
    may_train: bool = True

    @property
    def is_reply(self) -> bool:
        """Tells whether the turn is an assistant's, has something in it, and may train."""
        has_body = bool(self.message["content"].strip()) or "tool_calls" in self.message
        return self.may_train and self.message["role"] == "assistant" and has_body


def plain_reply(content: str) -> Message:
    return {"role": "assistant", "content": content}


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool({"role", "from"} & set(map(plain_name, value)))


def split_reasoning(content: str) -> tuple[str, str]:
    """Splits a reply into the thought block at its start, which may be empty, and the rest."""
    found = _INLINE_REASONING.match(content)
    return (found[1].strip(), content[found.end() :]) if found else ("", content)


def with_reasoning(message: Message, reasoning: str) -> Message:
    plain = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return plain | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else plain


def _tool_call(call: Any, note: Note) -> Message:
    """Normalizes a tool call. OpenAI has the arguments as a string, and most templates expect an object."""
    outer = Fields(call if isinstance(call, dict) else {}, note)
    given = outer.take("function")
    inner = Fields(given, note) if isinstance(given, dict) else outer
    name = inner.take("name")
    if not isinstance(name, str):
        raise RecordError(f"a tool call has no function name: {reprlib.repr(call)}")
    arguments = inner.take("arguments", "parameters")
    function = {"name": name, "arguments": {} if arguments is None else parsed(arguments)}
    result = {"type": outer.take("type") or "function", "function": function}
    if (call_id := outer.take("id")) is not None:
        result["id"] = call_id
    inner.finish(" in a tool call")
    outer.finish(" in a tool call")
    return result


def _may_train(fields: Fields, note: Note) -> bool:
    """Reads a reply's training flags. Another value, such as a weight of 0.5, is reported as unused."""
    may_train = True
    for name in _TRAINING_FLAGS:
        value = fields.peek(name)
        flag = bool(value) if value in (0, 1) else as_flag(value)
        if flag is None:
            continue
        fields.take(name)
        may_train &= flag
        if not flag and name != "weight":
            note(_FLAGGED)
    return may_train


def _reply(fields: Fields, content: Any, is_call: bool, place: str, note: Note) -> Turn:
    calls = as_list(fields.take("tool_calls"), "tool_calls")
    if (legacy := fields.take("function_call")) is not None:
        calls.append(parsed(legacy))
        note(_LEGACY_CALL)
    if is_call:  # ShareGPT has the call for the content, perhaps after a thought block
        reasoning, rest = split_reasoning(content) if isinstance(content, str) else ("", content)
        given = parsed(rest)
        text = ""
        calls += given if isinstance(given, list) else [given]
    else:
        text, reasoning = text_and_reasoning(content, place, note)
    reasoning = reasoning or as_text(fields.take(*REASONING_KEYS), place, note)
    for key in REASONING_KEYS:
        if fields.peek(key) in ("", reasoning):
            fields.take(key)
    if others := [key for key in REASONING_KEYS if fields.peek(key) is not None]:
        raise RecordError(f"{place} has two different reasonings, one of them in {others[0]!r}")
    may_train = _may_train(fields, note)
    message = with_reasoning(fields.take_rest() | {"role": "assistant", "content": text}, reasoning)
    if calls:
        message["tool_calls"] = [_tool_call(call, note) for call in calls]
    return Turn(message, may_train)


def _turn(given: Any, place: str, note: Note) -> Turn:
    """Normalizes one turn. Unknown keys stay in the message, as the template may read them."""
    if not isinstance(given, dict):
        raise RecordError(f"{place} should be an object, and is {reprlib.repr(given)}")
    if len(given) == 2 and given.get("role") in ("user", "assistant") and type(given.get("content")) is str:
        return Turn(dict(given))  # nearly all turns are in this form already
    fields = Fields(given, note)
    name = plain_name(str(fields.take("role", "from") or ""))
    if name not in _ROLES:
        raise RecordError(f"{place} has the role {name!r}, not system, user, assistant or tool")
    if not any(key in fields for key in ("content", "value", "tool_calls", "function_call")):
        raise RecordError(f"{place} has no content")
    role = _ROLES[name]
    content = fields.take("value", "content")
    if role == "assistant":
        return _reply(fields, content, name == "function_call", place, note)
    if role == "tool" and isinstance(content, dict):  # a result is JSON in every format
        content = json.dumps(content, ensure_ascii=False, default=str)
    for flag in _TRAINING_FLAGS:
        if fields.peek(flag) == 0 or as_flag(fields.peek(flag)) is False:  # only replies train anyway
            fields.take(flag)
    return Turn(fields.take_rest() | {"role": role, "content": as_text(content, place, note)})


def turns_of(given: list[Any], note: Note) -> list[Turn]:
    return [_turn(each, f"message {number}", note) for number, each in enumerate(given, 1)]


def turns_in(value: Any, role: str, name: str, note: Note) -> list[Turn]:
    """Reads a field that holds one turn's text, one turn, or a list of turns."""
    if is_turn(value) and {"content", "value"} & set(map(plain_name, value)):
        return turns_of([value], note)
    if isinstance(value, list) and value and all(map(is_turn, value)) and _has_known_role(value[0]):
        return turns_of(value, note)
    if role != "assistant":
        return [Turn({"role": role, "content": as_text(value, name, note)})]
    text, reasoning = text_and_reasoning(value, name, note)
    return [Turn(with_reasoning({"role": role, "content": text}, reasoning))]


def _has_known_role(turn: Mapping[str, Any]) -> bool:
    """A reply such as [{"from": "Elm", "to": "Ash"}] is a value, and no list of turns."""
    names = {plain_name(key): value for key, value in turn.items()}
    return plain_name(str(names.get("role") or names.get("from"))) in _ROLES


def tools_of(value: Any, note: Note) -> list[Any] | None:
    tools = []
    for tool in as_list(value, "tools"):
        if isinstance(tool, dict) and "name" in tool and "function" not in tool:
            schema = {key: each for key, each in tool.items() if key != "type"}
            tool = {"type": "function", "function": schema}
            note(_BARE_TOOLS)
        tools.append(tool)
    return tools or None
