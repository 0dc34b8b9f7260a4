"""The checks that score a reply, and the answers that they give."""

import inspect
import json
import math
import numbers
import os
import re
import reprlib
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypeAlias

from nbllm.datasets.questions import Question
from nbllm.errors import NbllmError
from nbllm.settings.checks import Check, function_of

#: Gets the question, the reply and its tokens.
Scoring: TypeAlias = Callable[[Question, str, list[int]], float]

_NUMBER = re.compile(
    r"(?:(?<![\w)])[-−])?[$€£]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)
_NOT_JSON = object()
FREE_REPLY_TOKENS, THINKING_TOKENS = 256, 1024


@dataclass(frozen=True)
class Answer:
    #: The record's file and line.
    origin: str
    #: Its last turn before the reply.
    prompt: str
    expected: str | None
    reply: str
    score: float


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return _NOT_JSON


def is_structured(text: str) -> bool:
    return isinstance(_parsed(text), dict | list)


def _equal(a: Any, b: Any) -> bool:
    """As JSON values. To Python, true would equal 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)


def field_scores(expected: str | None, reply: str) -> dict[str, bool]:
    """For each field of an expected JSON object, whether the reply has it right."""
    wanted, given = _parsed(expected or ""), _parsed(reply)
    if not isinstance(wanted, dict):
        return {}
    return {
        key: isinstance(given, dict) and key in given and _equal(x, given[key]) for key, x in wanted.items()
    }


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal(re.sub(r"[,$€£]", "", found[-1]).replace("−", "-")) if found else None


def _exact(expected: str, reply: str) -> bool:
    return _equal(_parsed(expected), _parsed(reply)) if is_structured(expected) else expected == reply


_COMPARISONS: dict[str, Callable[[str, str], bool]] = {
    "exact": _exact,
    "contains": lambda expected, reply: expected in reply,
    "number": lambda expected, reply: _last_number(expected) == _last_number(reply),
}


def name_of(check: Check) -> str:
    return check if isinstance(check, str) else getattr(check, "__name__", "the function")


def _loaded(check: str) -> Callable[..., Any]:
    path, name = function_of(check)
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises for a name that is too long)
        raise NbllmError(f"--check {check}: there is no file {path}.")
    try:
        function = runpy.run_path(path).get(name)
    except (Exception, SystemExit) as error:
        raise NbllmError(f"--check {check}: loading {path} raised {type(error).__name__}: {error}") from None
    if not callable(function):
        raise NbllmError(f"--check {check}: {path} has no function {name}.")
    return function  # type: ignore[no-any-return]


def _by_function(function: Callable[..., Any], name: str, questions: Sequence[Question]) -> Scoring:
    """It is called as TRL calls a reward function, but for one row at a time, so that an error has a row."""
    columns = dict.fromkeys(key for each in questions for key in each.record if key != "prompt")
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def score(question: Question, reply: str, tokens: list[int]) -> float:
        row = {key: question.record.get(key) for key in columns}
        row |= {"prompts": question.text, "completions": reply, "completion_ids": tokens}
        if question.is_conversational:
            row |= {"prompts": question.messages, "completions": [{"role": "assistant", "content": reply}]}
        try:
            result = function(
                **{key: [value] for key, value in row.items() if takes_any or key in parameters}
            )
        except (Exception, SystemExit) as error:
            raise NbllmError(f"{question.origin}: {name} raised {type(error).__name__}: {error}") from None
        values = result.tolist() if hasattr(result, "tolist") else result
        value = values[0] if isinstance(values, list | tuple) and len(values) == 1 else None
        value = value.item() if hasattr(value, "item") else value  # type: ignore[union-attr]
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise NbllmError(
                f"{question.origin}: {name} returned {reprlib.repr(result)}. "
                "It must return a list with one finite number for each completion."
            )
        return float(value)

    return score


def scoring_for(check: Check, questions: Sequence[Question]) -> Scoring:
    """Whatever can be wrong with a check is found now, before any reply is written."""
    if callable(check) or function_of(check)[1]:
        scoring = _by_function(check if callable(check) else _loaded(check), name_of(check), questions)
        for question in questions[:1]:
            scoring(question, question.expected or "", [])
        return scoring
    if check == "json":
        return lambda _, reply, __: float(_parsed(reply) is not _NOT_JSON)
    if check.startswith("regex:"):
        pattern = re.compile(check.removeprefix("regex:"))
        return lambda _, reply, __: float(bool(pattern.search(reply)))
    for question in questions:
        if question.expected is None:
            raise NbllmError(
                f"{question.origin} has no reply for --check {check} to compare with. "
                "Name its field with --field completion=NAME, or choose another check."
            )
        if check == "number" and _last_number(question.expected) is None:
            raise NbllmError(
                f"{question.origin}: its reply has no number for --check number to compare with."
            )
    return lambda question, reply, _: float(_COMPARISONS[check](question.expected or "", reply))


def token_limit(check: Check, questions: Sequence[Question], given: int | None) -> int:
    """A reply that must equal the expected one needs little more room. For others it may reason first."""
    longest = max(each.reply_tokens for each in questions)
    may_think = any(each.thought_end for each in questions)
    usual = 2 * longest + 8 if check == "exact" else max(longest, FREE_REPLY_TOKENS)
    return given or max(usual, THINKING_TOKENS * may_think)
