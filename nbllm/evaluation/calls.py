"""Finds the tool calls in a reply, in the ways that chat templates write them."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

#: A model may write anything, and each bracket is tried as the start of a value.
LONGEST_REPLY = 20_000
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_NAME_KEYS = ("name", "tool_name")
#: What stands between a function's name and its arguments.
_MARKUP = re.compile(
    r"<[^<>]*>|\[CALL_ID\]\w+|\[[A-Z_]+\]|```\w*|(?<=>)commentary\b|\bjson\b|functions\.|:\d+"
)
_TAGGED_CALL = re.compile(
    r"""<(?:function=|[\w:｜]*invoke name=")([^>"]+)"?>|<tool_call>\s*([\w.-]+)\s*(?=<)"""
)
_TAGGED_ARGUMENT = re.compile(
    r"""<[\w:｜]*parameter(?:=| name=")([^>"]+)[^>]*>(.*?)</[\w:｜]*parameter>"""
    r"|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    re.DOTALL,
)
_GEMMA_QUOTE = '<|"|>'
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}


class Call(NamedTuple):
    name: str
    arguments: Any


def _value_of(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return _CONSTANTS.get(text, text)


def _json_values(text: str) -> Iterator[tuple[str, Any]]:
    """Yields each outermost object or list with the text before it."""
    end = 0
    for bracket in re.finditer(r"[{\[]", text):
        if bracket.start() >= end:
            with suppress(ValueError, RecursionError):
                value, stop = json.JSONDecoder().raw_decode(text, bracket.start())
                yield text[end : bracket.start()], value
                end = stop


def _named_calls(value: Any) -> Iterator[Call]:
    """Yields the objects that have a name and arguments, however they are wrapped."""
    if isinstance(value, list):
        for each in value:
            yield from _named_calls(each)
    elif isinstance(value, dict):
        name = next((value[key] for key in _NAME_KEYS if key in value), None)
        arguments = next((value[key] for key in _ARGUMENT_KEYS if key in value), None)
        if isinstance(name, str) and arguments is not None:
            yield Call(name, _value_of(arguments) if isinstance(arguments, str) else arguments)
        else:
            yield from _named_calls([value.get("function"), value.get("tool_calls")])


def _json_calls(text: str) -> Iterator[Call]:
    values = list(_json_values(text))
    if named := list(_named_calls([value for _, value in values])):
        yield from named
        return
    for before, value in values:
        words = re.findall(r"[\w.-]+", _MARKUP.sub(" ", before))
        if isinstance(value, list):
            yield from (Call(*next(iter(x.items()))) for x in value if isinstance(x, dict) and len(x) == 1)
        elif found := re.search(r"<function=([^>]+)>\s*\Z", before):
            yield Call(found[1], value)
        elif words and re.search(
            r"<|\[[A-Z_]+\]|>>>|\A[\w.-]+\n\Z", before
        ):  # or else it is part of a sentence
            yield Call(words[-1], value)


def _tagged_calls(text: str) -> Iterator[Call]:
    starts = list(_TAGGED_CALL.finditer(text))
    for start, following in zip(starts, [*starts[1:], None], strict=False):
        body = text[start.end() : following.start() if following else None]
        if not body.lstrip().startswith("{"):
            found = _TAGGED_ARGUMENT.finditer(body)
            arguments = {x[1] or x[3]: _value_of((x[2] or x[4] or "").strip()) for x in found}
            yield Call(start[1] or start[2], arguments)


def _literal(node: ast.expr) -> Any:
    text = ast.unparse(node)
    return _CONSTANTS[text] if text in _CONSTANTS else ast.literal_eval(node)


def _python_calls(text: str) -> list[Call]:
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        found = re.search(r"\[[\w.]+\(.*\)\]", text, re.DOTALL)
        listed = ast.parse(found[0] if found else "None", mode="eval").body
        return [
            Call(ast.unparse(call.func), {each.arg: _literal(each.value) for each in call.keywords})
            for call in getattr(listed, "elts", [])
            if isinstance(call, ast.Call)
        ]
    return []


def _with_gemmas_values_as_json(text: str) -> str:
    """Gemma 4 leaves keys bare, and has a token of its own for quotes."""
    if "<|tool_call>call:" not in text:
        return text
    parts = text.split(_GEMMA_QUOTE)
    parts[::2] = [re.sub(r"(?<=[{,])\s*(\w+):", r'"\1":', part) for part in parts[::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    return "".join(parts)


def calls_in(reply: str) -> list[Call]:
    """A call's identifier is left out, as it is arbitrary."""
    text = _with_gemmas_values_as_json(reply[:LONGEST_REPLY])
    return list(_tagged_calls(text)) or _python_calls(text) or list(_json_calls(text))
