"""Recognizes a record by its field names, and turns it into a document or a conversation."""

import ast
import json
import math
import re
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from nbllm.settings import TextSettings

Message: TypeAlias = dict[str, Any]

#: Each kind's fields, with the names that they go by. The first kind whose fields a record has is its kind.
_REQUIRED: dict[str, dict[str, tuple[str, ...]]] = {
    "messages": {"messages": ("messages",)},
    "sharegpt": {"conversations": ("conversations", "conversation")},
    "alpaca": {"instruction": ("instruction",), "output": ("output", "response")},
    "completion": {
        "prompt": ("prompt", "question", "input"),
        "completion": ("completion", "response", "answer", "output"),
    },
    "text": {"text": ("text",)},
}
_OPTIONAL = {"system": ("system", "system_prompt"), "tools": ("tools",), "input": ("input", "context")}
_ROLE_NAMES = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt chatgpt bot model function_call",
    "tool": "tool function observation function_response ipython",
}
_ROLES = {alias: role for role, aliases in _ROLE_NAMES.items() for alias in aliases.split()}


class RecordError(Exception):
    """The cause, without the place."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    #: The indices of the messages that train.
    replies: list[int]
    tools: list[Any] | None = None


def plain_name(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip("\ufeff").strip().lower())


def _text(value: Any, field: str) -> str:
    if value is None:
        return ""
    if isinstance(value, list):  # content in parts
        for part in value:
            if not isinstance(part, str) and not (isinstance(part, dict) and "text" in part):
                raise RecordError(f"{field} has a part that is not text: {reprlib.repr(part)}")
        return "".join(_text(part if isinstance(part, str) else part["text"], field) for part in value)
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise RecordError(f"{field} should be text, and is {reprlib.repr(value)}")
    return value


def _parsed(value: Any) -> Any:
    """A table's cell holds a list as JSON, or as pandas writes it."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _list(value: Any, field: str) -> list[Any]:
    value = _parsed(value or [])
    if not isinstance(value, list):
        raise RecordError(f"{field} should be a list, and is {reprlib.repr(value)}")
    return value


def _tool_call(call: Any) -> Message:
    """Templates expect the arguments as an object, and OpenAI's format has them as a string."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise RecordError(f"a tool call has no function name: {reprlib.repr(call)}")
    function = function | {"arguments": _parsed(function.get("arguments", {}))}
    return {"type": "function", **(call if "function" in call else {}), "function": function}


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise RecordError(f"message {number} should be an object, and is {reprlib.repr(turn)}")
    message = {plain_name(key): value for key, value in turn.items() if value is not None}
    role = plain_name(message.pop("role", None) or message.pop("from", ""))
    if role not in _ROLES:
        raise RecordError(f"message {number} has the role {role!r}, not system, user, assistant or tool")
    if not {"content", "value", "tool_calls"} & set(map(plain_name, turn)):
        raise RecordError(f"message {number} has no content")
    content = message.pop("content", None) if "value" not in message else message.pop("value")
    if role == "function_call":
        calls = _parsed(content)
        content, message["tool_calls"] = "", calls if isinstance(calls, list) else [calls]
    if _ROLES[role] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    thoughts = [message[name] for name in ("reasoning_content", "thinking", "reasoning") if name in message]
    if thoughts:
        message |= {"reasoning_content": thoughts[0], "thinking": thoughts[0]}  # templates read either
    if calls := _list(message.pop("tool_calls", None), "tool_calls"):
        message["tool_calls"] = list(map(_tool_call, calls))
    return message | {"role": _ROLES[role], "content": _text(content, f"message {number}")}


def _messages(turns: list[Any]) -> list[Message]:
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def _as_turns(value: Any, role: str, field: str) -> list[Message]:
    is_turns = isinstance(value, list) and all(isinstance(x, dict) and "text" not in x for x in value)
    return _messages(value) if is_turns else [{"role": role, "content": _text(value, field)}]


class Schema:
    """The kinds and field names that the settings allow."""

    def __init__(self, settings: TextSettings) -> None:
        given = {field: (plain_name(name),) for field, name in settings.fields.items()}
        kinds = [settings.data_kind] if settings.data_kind else list(_REQUIRED)
        kinds = [kind for kind in kinds if given.keys() & _REQUIRED[kind].keys()] or kinds
        self._optional = {field: given.get(field, names) for field, names in _OPTIONAL.items()}
        self._required = {
            kind: {field: given.get(field, names) for field, names in _REQUIRED[kind].items()}
            | {field: given[field] for field in given.keys() & _OPTIONAL.keys()}
            for kind in kinds
        }

    def kind_of(self, names: Collection[str]) -> str | None:
        for kind, fields in self._required.items():
            if all(any(name in names for name in aliases) for aliases in fields.values()):
                return kind
        return None

    def expected(self) -> str:
        kinds = (" and ".join(names[0] for names in fields.values()) for fields in self._required.values())
        return f"{'; or '.join(kinds)}. Name other fields as in --field prompt=NAME --field completion=NAME"

    def read(self, record: Any) -> tuple[str, str | Conversation]:
        """The record's kind and content."""
        if isinstance(record, str | list):
            record = {"text" if isinstance(record, str) else "messages": record}
        if not isinstance(record, Mapping):
            raise RecordError(f"a record should be an object, and this is {reprlib.repr(record)}")
        record = {plain_name(key): value for key, value in record.items()}
        kind = self.kind_of(record)
        if kind is None:
            raise RecordError(f"its fields are {reprlib.repr(list(record))}, and it needs {self.expected()}")
        names = {
            field: next((name for name in aliases if name in record), None)
            for field, aliases in (self._optional | self._required[kind]).items()
        }
        if kind == "completion" and names["input"] == names["prompt"]:
            names["input"] = None
        fields = {field: record.get(name) for field, name in names.items()}
        return kind, _text(fields["text"], "text") if kind == "text" else _conversation(kind, fields)


def _conversation(kind: str, fields: Mapping[str, Any]) -> Conversation:
    prompt: list[Message] = []
    if kind in ("messages", "sharegpt"):
        (field,) = _REQUIRED[kind]
        rest = _messages(_list(fields[field], field))
    else:
        asked, answered = _REQUIRED[kind]
        prompt = _as_turns(fields[asked], "user", asked)
        rest = _as_turns(fields[answered], "assistant", answered)
        if prompt and (extra := _text(fields["input"], "input")).strip():
            prompt[-1]["content"] += f"\n\n{extra}"
    system = _text(fields["system"], "system")
    if system.strip() and all(message["role"] != "system" for message in prompt + rest):
        prompt.insert(0, {"role": "system", "content": system})
    # A reply with nothing before it is a greeting, or a sign that a column is empty.
    first = next((at for at, message in enumerate(prompt + rest) if message["content"].strip()), math.inf)
    replies = [
        at
        for at, message in enumerate(rest, len(prompt))
        if at > first
        and message["role"] == "assistant"
        and message.get("weight") != 0
        and (message["content"].strip() or "tool_calls" in message)
    ]
    return Conversation(prompt + rest, replies, _list(fields["tools"], "tools") or None)
