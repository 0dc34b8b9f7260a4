"""Recognizes a record by its field names, and turns it into a document or a conversation."""

import functools
import logging
import math
import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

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
from nbllm.datasets.read.pairs import PAIR_FIELDS, Labelled, Pair, PairReader, Record
from nbllm.datasets.read.values import (
    Fields,
    as_list,
    as_text,
    is_empty,
    parsed,
    plain_name,
    unused_fields,
)
from nbllm.settings import TextSettings

#: A kind's fields, with the names that they go by.
type Names = dict[str, tuple[str, ...]]

_PROMPT = ("prompt", "question", "input")
#: The first kind whose fields a record has is its kind.
_REQUIRED: dict[str, Names] = {
    "messages": {"messages": ("messages",)},
    "sharegpt": {"conversations": ("conversations", "conversation")},
    "alpaca": {"instruction": ("instruction",), "output": ("output", "response")},
    "completion": {"prompt": _PROMPT, "completion": ("completion", "response", "answer", "output")},
    "text": {"text": ("text",)},
}
_PAIR_PROMPT = ("messages", "conversations", "conversation", "instruction", *_PROMPT)
_OPTIONAL: Names = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "input": ("input", "context"),
}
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


class Row(dict[str, Any]):
    """A record from a text table, whose cells are all strings."""


class Schema:
    """The kinds and field names that the settings allow."""

    def __init__(self, settings: TextSettings, fields: Mapping[str, str] | None = None) -> None:
        """`fields` are those of --field that apply. A schema without them knows only the usual names."""
        self.settings = settings
        self.fields = dict(fields or {})
        #: The records are texts with labels, whose fields `reply_to_text` has found.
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
        self.pairs = PairReader(settings, given)
        self._pair_prompt = given.get("prompt") or given.get("instruction") or _PAIR_PROMPT
        names_another_kind = settings.data_kind or given.keys() - _OPTIONAL.keys() - {"prompt", *PAIR_FIELDS}
        if self.pairs.wants_one_side or not names_another_kind:
            self._required["pair"] = {side: (side, *names) for side, names in self.pairs.names.items()}

    def fitted(self, names: Collection[str]) -> "Schema":
        """Fits the schema to a file's fields. --field applies if the file has them and needs no others."""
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
        """Returns the columns of a table that go into its samples."""
        fields = self._optional | self._required.get(self.kind_of(names) or "", {})
        return {name for aliases in fields.values() for name in aliases if name in names}

    def reply_to_text(self, names: Collection[str]) -> str | None:
        """Finds the field that holds each text's label, if the records are labelled texts."""
        settings = self.settings
        is_specified = settings.data_kind not in (None, "completion") or self.fields.keys() - _OPTIONAL.keys()
        if is_specified or self.pairs.is_required or settings.asks_for == "next reply":
            return None
        # Beside input_ids, the labels are tokens.
        if "text" not in names or not {*_PAIR_PROMPT, *PAIR_FIELDS, "input_ids"}.isdisjoint(names):
            return None
        others = [name for name in names if name != "text" and not _ROW_ID.fullmatch(name)]
        known = _REPLIES_TO_TEXT + (_LONE_REPLIES_TO_TEXT if len(others) == 1 else ())
        return next((name for name in known if name in others), None)

    def for_two_columns(self, names: list[str], knows_labels: bool) -> tuple[str, str]:
        """Decides which of two columns with unknown names is the prompt, and which the completion."""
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
        """Returns the columns of a record that stands for many, as its fields are lists of one length."""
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
        """Returns a record's kind and content, and notes every field that is not in that content."""
        if isinstance(record, str | list):
            record = {"text" if isinstance(record, str) else "messages": record}
        if not isinstance(record, Mapping):
            raise RecordError(f"a record should be an object, and this is {reprlib.repr(record)}")
        if isinstance(record, Row):
            record = _with_turns_parsed(record, note)
        fields = Fields(self.pairs.with_usual_names(record), note)
        kind = self.kind_of(fields.names)
        self.pairs.require_both_sides(fields)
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
        content = self.pairs.checked(content, note)
        if self.settings.asks_for and isinstance(content, Conversation):
            content = _with_one_reply(content, self.settings.asks_for)
        fields.finish()
        return kind, content

    def is_pair(self, record: Any) -> bool:
        """Tells whether a record is a pair, even a broken one, so that its error is that of a pair."""
        if isinstance(record, RecordError):
            raise record
        if self.pairs.wants_one_side or not isinstance(record, Mapping):
            return False
        fields = Fields(self.pairs.with_usual_names(record), lambda _: None)
        kind = self.kind_of(fields.names)
        return self._is_pair(kind, fields) if kind else any(name in fields for name in PAIR_FIELDS)

    def _is_pair(self, kind: str, fields: Fields) -> bool:
        """Some data sets have one side of a pair in the usual fields too, and those are read as usual."""
        if kind == "pair":
            return True
        if "pair" not in self._required or not all(name in fields for name in PAIR_FIELDS):
            return False
        if self.pairs.is_required or kind == "prompt":
            return True
        if kind in ("messages", "sharegpt"):
            (names,) = self._required[kind].values()
            name = next(name for name in names if name in fields)
            last = turns_of(as_list(fields.peek(name), name)[-1:], lambda _: None)
            return not last or last[0].message["role"] != "assistant"
        return self.pairs.wants_one_side

    def _pair(self, fields: Fields, note: Note) -> Pair | Conversation:
        name = next((name for name in self._pair_prompt if name in fields), None)
        prompt = turns_in(fields.take(name), "user", name, note) if name else []
        assemble = functools.partial(self._assembled, fields=fields, note=note)
        return self.pairs.read(prompt, fields, assemble, note)

    def _conversation(self, kind: str, fields: Fields, note: Note) -> Conversation | Labelled:
        prompt: list[Turn] = []
        if kind in ("messages", "sharegpt"):
            ((field, names),) = self._required[kind].items()
            rest = turns_of(as_list(fields.take(*names), field), note)
        elif kind == "prompt":
            prompt = turns_in(_take_first(fields, self._required[kind]["prompt"]), "user", kind, note)
            rest = []
        else:
            required = self._required[kind]
            prompt_field, reply_field = required
            prompt = turns_in(_take_first(fields, required[prompt_field]), "user", prompt_field, note)
            rest = turns_in(_take_first(fields, required[reply_field]), "assistant", reply_field, note)
        conversation = self._assembled(prompt, rest, fields, note)
        if self.fields.get("completion") in ("label_text", "label_name") and self.is_labelled_text:
            fields.take("label")  # the same class, so false does not mark a bad reply
        if self.settings.asks_for and not conversation.replies:
            return conversation  # a lone prompt keeps its label, for a function to check the reply against
        return self.pairs.with_label(conversation, fields)

    def _assembled(self, prompt: list[Turn], rest: list[Turn], fields: Fields, note: Note) -> Conversation:
        """Builds a conversation with the record's optional fields. Replies in the prompt are only context."""
        if prompt:
            extra = as_text(_take_first(fields, self._optional["input"]), "input", note)
            if extra.strip():
                prompt[-1].message["content"] += f"\n\n{extra}"
        turns = [Turn(turn.message, may_train=False) for turn in prompt] + rest
        opening = int(bool(turns) and turns[0].message["role"] == "system")
        turns[opening:opening] = _history(fields.take("history"), note)
        turns = self._system_turn(turns, fields, note) + turns
        messages = [turn.message for turn in turns]
        # A reply with nothing before it is a greeting, or a sign that a column is empty.
        first = next((at for at, x in enumerate(messages) if x["content"].strip()), math.inf)
        replies = [at for at, turn in enumerate(turns) if at > first and turn.is_reply]
        if not is_empty(fields.peek("functions")) and is_empty(fields.peek("tools")):
            note(_FUNCTIONS)
        tools = tools_of(fields.take(*self._optional["tools"]), note)
        variables = _variables(fields.take("chat_template_kwargs"), note)
        return Conversation(messages, replies, tools, variables)

    def _system_turn(self, turns: list[Turn], fields: Fields, note: Note) -> list[Turn]:
        """Returns the system turn to add, if any. A system field beside a system turn stays unused."""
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
    """Takes the first field that is present, even if empty: a later name may have another meaning."""
    return fields.take(*[name for name in names if name in fields][:1])


def _with_one_reply(conversation: Conversation, asks_for: str) -> Conversation:
    """Keeps only the last reply as a target. A placeholder stands for one that is yet to be written."""
    messages = conversation.messages
    is_question = bool(messages) and messages[-1]["role"] != "assistant" and messages[-1]["content"].strip()
    if is_question and (asks_for == "next reply" or not conversation.replies):
        return replace(conversation, messages=[*messages, plain_reply(ANSWER)], replies=[len(messages)])
    return replace(conversation, replies=conversation.replies[-1:])


def _document(fields: Fields, names: tuple[str, ...], note: Note) -> str:
    value = fields.take(*names)
    if isinstance(value, dict):
        raise RecordError(f"text should be text, and is {reprlib.repr(value)}")
    unused = fields.unused()
    if len(unused) == 1 and not re.match(r"(?i)id$|column \d|unnamed|$", unused[0]):
        flags = f"--field prompt={names[0]} --field completion={unused[0][:60]}"
        note(Notice(f"{unused_fields(unused).text}. To train it as the reply, give {flags}"))
        fields.take_rest()
    return as_text(value, "text", note)


def _history(value: Any, note: Note) -> list[Turn]:
    """Reads earlier exchanges, which Alpaca has as a list of pairs of a question and its answer."""
    exchanges = as_list(value, "history")
    if not exchanges:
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
    variables = parsed(value)
    if not isinstance(variables, dict):
        raise RecordError(f"chat_template_kwargs should be an object, and is {reprlib.repr(value)}")
    note(_VARIABLES)
    return variables


def _as_column(value: Any) -> list[Any] | None:
    """Reads a value as a column: a list, or the object keyed by indices that pandas writes."""
    if isinstance(value, dict) and value and all(str(key).isdecimal() for key in value):
        return list(value.values())
    if isinstance(value, list) and value and dict not in map(type, value):
        return value
    return None


def _with_turns_parsed(row: Row, note: Note) -> dict[str, Any]:
    """Parses the cells that spell a list of turns. Outside a table such a text stays a text."""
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
