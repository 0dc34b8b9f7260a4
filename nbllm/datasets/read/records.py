"""Recognizes a record by its field names, and turns it into a document or a conversation."""

import logging
import math
import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from nbllm.datasets.notices import Note, Notice, RecordError, reinterpreted
from nbllm.datasets.read.messages import (
    ANSWER,
    Conversation,
    Turn,
    is_turn,
    plain_reply,
    tools_of,
    turns_in,
    turns_of,
)
from nbllm.datasets.read.pairs import prompt_once, sides_of
from nbllm.datasets.read.values import (
    Fields,
    as_flag,
    as_list,
    as_text,
    is_empty,
    parsed,
    plain_name,
    unused_fields,
)
from nbllm.settings import TextSettings

#: A kind's fields, with the names that they go by.
Names: TypeAlias = dict[str, tuple[str, ...]]

_PROMPT = ("prompt", "question", "input")
#: The first kind whose fields a record has is its kind.
_REQUIRED: dict[str, Names] = {
    "messages": {"messages": ("messages",)},
    "sharegpt": {"conversations": ("conversations", "conversation")},
    "alpaca": {"instruction": ("instruction",), "output": ("output", "response")},
    "completion": {"prompt": _PROMPT, "completion": ("completion", "response", "answer", "output")},
    "text": {"text": ("text",)},
}
_PAIR: Names = {"chosen": ("chosen",), "rejected": ("rejected",)}
_PAIR_PROMPT = ("messages", "conversations", "conversation", "instruction", *_PROMPT)
_OPTIONAL: Names = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "input": ("input", "context"),
}
_LABELS = ("label", "kto_tag")
#: A field with one of these names is the reply to the text beside it. A class's name comes before its number.
_REPLIES_TO_TEXT = (
    *_REQUIRED["completion"]["completion"],
    *("label_text", "label_name", "label", "labels", "target", "class", "intent", "sentiment", "emotion"),
)
#: These may also describe a document, so they are replies only where the record has nothing else.
_LONE_REPLIES_TO_TEXT = ("category", "topic", "tag", "tags", "summary", "translation")
_ROW_ID = re.compile(r"(.+_)?(id|idx|uid|uuid)|index|_*index_level_\d+_*|(column|unnamed:)_\d+|")
_HISTORY = reinterpreted("has a history, which is read as earlier exchanges whose replies train")
_VARIABLES = reinterpreted("has chat_template_kwargs of its own, which are passed to the template")
_FUNCTIONS = reinterpreted("has functions, which are read as tools")
_TURNS_IN_A_CELL = reinterpreted("has a list of messages in a cell, which is read as those messages")
_GIVEN_SYSTEM = Notice("is given the system turn of -sys", logging.INFO)
_OWN_SYSTEM = Notice("has a system turn already, which -sys does not replace", logging.INFO)


@dataclass(frozen=True)
class Pair:
    """A preferred reply and a worse one, to the same prompt."""

    chosen: Conversation
    rejected: Conversation
    #: It came as two whole texts, which no chat template is applied to.
    is_plain_text: bool = False


@dataclass(frozen=True)
class Labelled:
    """A reply that is marked as good or as bad."""

    conversation: Conversation
    is_good: bool


Record: TypeAlias = str | Conversation | Pair | Labelled


class Row(dict[str, Any]):
    """A record from a text table, whose cells are all strings."""


class Schema:
    """The kinds and field names that the settings allow."""

    def __init__(self, settings: TextSettings, fields: Mapping[str, str] | None = None) -> None:
        """`fields` are those of --field that apply. A schema without them knows only the usual names."""
        self.settings = settings
        self.fields = dict(fields or {})
        #: Its fields were found by `reply_to_text`.
        self.is_labelled_text = False
        given: Names = {field: (plain_name(name),) for field, name in self.fields.items()}
        kinds = [settings.data_kind] if settings.data_kind else list(_REQUIRED)
        kinds = [kind for kind in kinds if given.keys() & _REQUIRED[kind].keys()] or kinds
        self._optional = {field: given.get(field, names) for field, names in _OPTIONAL.items()}
        self._required = {
            kind: {field: given.get(field, names) for field, names in _REQUIRED[kind].items()}
            for kind in kinds
        }
        if settings.asks_for:
            self._required.pop("text", None)
            if not given.keys() & {"completion", "output"}:
                self._required["prompt"] = {"prompt": given.get("prompt", (*_PROMPT, "instruction", "text"))}
        #: --field completion=chosen asks for the good replies of pairs.
        self._takes_chosen = ("chosen",) in (given.get("completion"), given.get("output"))
        self._pair_prompt = given.get("prompt") or given.get("instruction") or _PAIR_PROMPT
        self._needs_preferences = settings.record_kind in ("pairs", "labels")
        if self._takes_chosen or not (settings.data_kind or given.keys() - _OPTIONAL.keys() - {"prompt"}):
            self._required["pair"] = _PAIR

    def fitted(self, names: Collection[str]) -> "Schema":
        """For a file with these fields. --field applies if the file has what it names, and needs no more."""
        present = {field: name for field, name in self.settings.fields.items() if plain_name(name) in names}
        if not present:
            return self
        given = Schema(self.settings, present)
        return given if given.kind_of(names) or not self.kind_of(names) else self

    def kind_of(self, names: Collection[str]) -> str | None:
        present = set(names)
        for kind, fields in self._required.items():
            if not any(map(present.isdisjoint, fields.values())):
                return kind
        return None

    def knows(self, names: Collection[str]) -> bool:
        return self.fitted(names).kind_of(names) is not None

    def names_read(self, names: Collection[str]) -> set[str]:
        """Those among a table's columns that go into its samples."""
        fields = self._optional | self._required.get(self.kind_of(names) or "", {})
        return {name for aliases in fields.values() for name in aliases if name in names}

    def reply_to_text(self, names: Collection[str]) -> str | None:
        """The field that holds each text's label, if these are the fields of labelled texts."""
        settings = self.settings
        is_chosen = settings.data_kind not in (None, "completion") or self.fields.keys() - _OPTIONAL.keys()
        if is_chosen or self._needs_preferences or settings.asks_for == "next reply":
            return None
        # Beside input_ids, the labels are tokens.
        if "text" not in names or not {*_PAIR_PROMPT, *_PAIR, "input_ids"}.isdisjoint(names):
            return None
        others = [name for name in names if name != "text" and not _ROW_ID.fullmatch(name)]
        known = _REPLIES_TO_TEXT + (_LONE_REPLIES_TO_TEXT if len(others) == 1 else ())
        return next((name for name in known if name in others), None)

    def for_two_columns(self, names: list[str], knows_labels: bool) -> tuple[str, str]:
        """The prompt's and the completion's, for a table whose header does not say."""
        first, second = names
        known = self._required["completion"]
        is_reversed = second in (*known["prompt"], "instruction", "query") or first in known["completion"]
        if knows_labels and first in _REPLIES_TO_TEXT and second not in _REPLIES_TO_TEXT:
            is_reversed = True
        return (second, first) if is_reversed else (first, second)

    def expected(self) -> str:
        kinds = (" and ".join(names[0] for names in fields.values()) for fields in self._required.values())
        return f"{'; or '.join(kinds)}. Name other fields as in --field prompt=NAME --field completion=NAME"

    def columns_of(self, record: Any) -> dict[str, list[Any]] | None:
        """If the fields that a record needs are all lists of one length, it is many records."""
        if type(record) is not dict:
            return None
        columns = {key: column for key, value in record.items() if (column := _as_column(value))}
        if not columns:
            return None
        by_name = {plain_name(key): column for key, column in columns.items()}
        kind = self.kind_of(list(map(plain_name, record)))
        if kind is None or self.kind_of(by_name) != kind:
            return None
        if kind in ("messages", "sharegpt") and not any(isinstance(x[0], list) for x in by_name.values()):
            return None
        needed = {name for aliases in self._required[kind].values() for name in aliases} & by_name.keys()
        lengths = {len(by_name[name]) for name in needed}
        if len(lengths) > 1:
            return None
        return {key: column for key, column in columns.items() if len(column) in lengths}

    def read(self, record: Any, note: Note) -> tuple[str, Record]:
        """The record's kind and content. `note` hears of every field that is not in that content."""
        if isinstance(record, str | list):
            record = {"text" if isinstance(record, str) else "messages": record}
        if not isinstance(record, Mapping):
            raise RecordError(f"a record should be an object, and this is {reprlib.repr(record)}")
        fields = Fields(_with_turns_parsed(record, note) if isinstance(record, Row) else record, note)
        kind = self.kind_of(fields.names)
        if self._needs_preferences and ("chosen" in fields) != ("rejected" in fields):
            raise RecordError(f"it has no {'rejected' if 'chosen' in fields else 'chosen'} reply")
        if kind is None:
            raise RecordError(f"its fields are {reprlib.repr(fields.names)}, and it needs {self.expected()}")
        content: Record
        if self._is_pair(kind, fields):
            kind = "pair"
            content = self._pair(fields, note)
        elif kind == "text":
            content = _document(fields, self._required[kind]["text"], note)
        else:
            content = self._conversation(kind, fields, note)
        if self._needs_preferences:
            content = self._as_preference(content, note)
        if self.settings.asks_for and isinstance(content, Conversation):
            content = _with_one_reply(content, self.settings.asks_for)
        fields.finish()
        return kind, content

    def is_pair(self, record: Any) -> bool:
        """Even if it is a bad one, so that its error is that of a pair."""
        if isinstance(record, RecordError):
            raise record
        if self._takes_chosen or not isinstance(record, Mapping):
            return False
        fields = Fields(record, lambda _: None)
        kind = self.kind_of(fields.names)
        return self._is_pair(kind, fields) if kind else any(name in fields for name in _PAIR)

    def _as_preference(self, content: Record, note: Note) -> Pair | Labelled:
        if isinstance(content, Pair):
            return content
        if self.settings.record_kind == "pairs":
            way_out = " (--objective kto trains on labelled rows)" if isinstance(content, Labelled) else ""
            raise RecordError(f"it is no pair of a chosen and a rejected reply{way_out}")
        if not isinstance(content, Labelled):
            raise RecordError(
                "it has no label of true or false, and is no pair of a chosen and a rejected reply"
            )
        replies = content.conversation.replies
        if len(replies) > 1:
            note(Notice("has several replies, and its label is taken to be about the last", logging.INFO))
        return replace(content, conversation=replace(content.conversation, replies=replies[-1:]))

    def _is_pair(self, kind: str, fields: Fields) -> bool:
        """Some data sets have the chosen reply in the usual fields too, and those are read as usual."""
        if kind == "pair" or "pair" not in self._required or not all(name in fields for name in _PAIR):
            return kind == "pair"
        if self._needs_preferences or kind == "prompt":
            return True
        if kind in ("messages", "sharegpt"):
            (names,) = self._required[kind].values()
            name = next(name for name in names if name in fields)
            last = turns_of(as_list(fields.peek(name), name)[-1:], lambda _: None)
            return not last or last[0].message["role"] != "assistant"
        return self._takes_chosen

    def _pair(self, fields: Fields, note: Note) -> Pair | Conversation:
        name = next((name for name in self._pair_prompt if name in fields), None)
        prompt = turns_in(fields.take(name), "user", name, note) if name else []
        chosen = turns_in(fields.take("chosen"), "assistant", "chosen", note)
        if self._takes_chosen or self.settings.record_kind is None:
            level = logging.INFO if self._takes_chosen else logging.WARNING
            note(reinterpreted("has a chosen and a rejected reply, and only the chosen one is used", level))
            fields.take("rejected")
            return self._assembled(*prompt_once(prompt, chosen, note), fields, note)
        rejected = turns_in(fields.take("rejected"), "assistant", "rejected", note)
        prompt, chosen, rejected, is_plain_text = sides_of(prompt, chosen, rejected, note)
        context = self._assembled(prompt, [], fields, note)

        def answered(side: list[Turn], name: str) -> Conversation:
            replies = [len(context.messages) + at for at, turn in enumerate(side) if _is_reply(turn)]
            if not replies:
                raise RecordError(f"its {name} reply is empty")
            return replace(context, messages=context.messages + [x.message for x in side], replies=replies)

        return Pair(answered(chosen, "chosen"), answered(rejected, "rejected"), is_plain_text)

    def _conversation(self, kind: str, fields: Fields, note: Note) -> Conversation | Labelled:
        prompt: list[Turn] = []
        if kind in ("messages", "sharegpt"):
            ((field, names),) = self._required[kind].items()
            rest = turns_of(as_list(fields.take(*names), field), note)
        elif kind == "prompt":
            prompt = turns_in(_take_first(fields, self._required[kind]["prompt"]), "user", kind, note)
            rest = []
        else:
            (asked, asked_as), (answered, answered_as) = self._required[kind].items()
            prompt = turns_in(_take_first(fields, asked_as), "user", asked, note)
            rest = turns_in(_take_first(fields, answered_as), "assistant", answered, note)
        conversation = self._assembled(prompt, rest, fields, note)
        if self.fields.get("completion") in ("label_text", "label_name") and self.is_labelled_text:
            fields.take("label")  # the same class, so false does not mark a bad reply
        # A row that has only a prompt keeps its label, for a function to check the reply against.
        for name in _LABELS if conversation.replies or not self.settings.asks_for else ():
            label = fields.peek(name)
            if self._needs_preferences and label in (0, 1, "0", "1"):  # elsewhere a number may be a class
                label = bool(int(label))
            if (is_good := as_flag(label)) is not None:
                fields.take(name)
                return Labelled(conversation, is_good)
        return conversation

    def _assembled(self, prompt: list[Turn], rest: list[Turn], fields: Fields, note: Note) -> Conversation:
        """Adds the optional fields. The prompt's own replies are only context."""
        if prompt and (extra := as_text(_take_first(fields, self._optional["input"]), "input", note)).strip():
            prompt[-1].message["content"] += f"\n\n{extra}"
        turns = [Turn(turn.message, may_train=False) for turn in prompt] + rest
        opening = int(bool(turns) and turns[0].message["role"] == "system")
        turns[opening:opening] = _history(fields.take("history"), note)
        turns = self._system_turn(turns, fields, note) + turns
        messages = [turn.message for turn in turns]
        # A reply with nothing before it is a greeting, or a sign that a column is empty.
        first = next((at for at, x in enumerate(messages) if x["content"].strip()), math.inf)
        replies = [at for at, turn in enumerate(turns) if at > first and _is_reply(turn)]
        if not is_empty(fields.peek("functions")) and is_empty(fields.peek("tools")):
            note(_FUNCTIONS)
        tools = tools_of(fields.take(*self._optional["tools"]), note)
        return Conversation(messages, replies, tools, _variables(fields.take("chat_template_kwargs"), note))

    def _system_turn(self, turns: list[Turn], fields: Fields, note: Note) -> list[Turn]:
        """The one that is to be added, if any. Beside a system turn, a field for one stays unused."""
        own = [turn.message["content"] for turn in turns if turn.message["role"] == "system"]
        names = self._optional["system"]
        given = self.settings.system_prompt
        if own:
            fields.take(*(name for name in names if fields.peek(name) == own[0]))
        system = "" if own else as_text(fields.take(*names), "system", note)
        if given is not None:
            note(_OWN_SYSTEM if own or system.strip() else _GIVEN_SYSTEM)
        if system.strip():
            return [Turn({"role": "system", "content": system})]
        return [] if own or given is None else [Turn({"role": "system", "content": given})]


def _take_first(fields: Fields, names: tuple[str, ...]) -> Any:
    """Even if it is empty: a later name may be a field with another meaning."""
    return fields.take(*[name for name in names if name in fields][:1])


def _with_one_reply(conversation: Conversation, asks_for: str) -> Conversation:
    """Where the reply is still to be written, a mark stands for it."""
    messages = conversation.messages
    is_question = bool(messages) and messages[-1]["role"] != "assistant" and messages[-1]["content"].strip()
    if is_question and (asks_for == "next reply" or not conversation.replies):
        return replace(conversation, messages=[*messages, plain_reply(ANSWER)], replies=[len(messages)])
    return replace(conversation, replies=conversation.replies[-1:])


def _is_reply(turn: Turn) -> bool:
    message = turn.message
    has_body = bool(message["content"].strip()) or "tool_calls" in message
    return turn.may_train and message["role"] == "assistant" and has_body


def _document(fields: Fields, names: tuple[str, ...], note: Note) -> str:
    value = fields.take(*names)
    if isinstance(value, dict):
        raise RecordError(f"text should be text, and is {reprlib.repr(value)}")
    if len(unused := fields.unused()) == 1 and not re.match(r"(?i)id$|column \d|unnamed|$", unused[0]):
        flags = f"--field prompt={names[0]} --field completion={unused[0][:60]}"
        note(Notice(f"{unused_fields(unused).text}. To train it as the reply, give {flags}"))
        fields.take_rest()
    return as_text(value, "text", note)


def _history(value: Any, note: Note) -> list[Turn]:
    """Alpaca's is a list of pairs of a question and its answer."""
    if not (exchanges := as_list(value, "history")):
        return []
    note(_HISTORY)
    if all(map(is_turn, exchanges)):
        return turns_of(exchanges, note)
    turns = []
    for exchange in exchanges:
        if not isinstance(exchange, list | tuple) or len(exchange) != 2:
            raise RecordError(f"history should be pairs of texts, and has {reprlib.repr(exchange)}")
        turns += turns_in(exchange[0], "user", "history", note)
        turns += turns_in(exchange[1], "assistant", "history", note)
    return turns


def _variables(value: Any, note: Note) -> dict[str, Any]:
    if is_empty(value):
        return {}
    if not isinstance(variables := parsed(value), dict):
        raise RecordError(f"chat_template_kwargs should be an object, and is {reprlib.repr(value)}")
    note(_VARIABLES)
    return variables


def _as_column(value: Any) -> list[Any] | None:
    """pandas writes a column as an object whose keys are the indices."""
    if isinstance(value, dict) and value and all(str(key).isdecimal() for key in value):
        return list(value.values())
    if isinstance(value, list) and value and dict not in map(type, value):
        return value
    return None


def _with_turns_parsed(row: Row, note: Note) -> dict[str, Any]:
    """Only in a table is a text that spells a list of turns taken for one."""
    record = dict(row)
    for key, cell in row.items():
        if re.match(r"""\[\s*\{\s*["'](role|from|content|value)["']\s*:""", cell):
            turns = parsed(cell)
            if isinstance(turns, list) and all(map(is_turn, turns)):
                record[key] = turns
                if plain_name(key) not in ("messages", "conversations", "conversation"):
                    note(_TURNS_IN_A_CELL)
            elif re.search(r"""["']role["']\s*:\s*["'](user|assistant)""", cell):
                raise RecordError(f"{key} looks like a list of messages, but is not valid JSON or Python")
    return record
