"""The checks that score a reply, and the answers that they give."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypeAlias

from nbllm.datasets.chat.questions import Question
from nbllm.errors import NbllmError
from nbllm.evaluation.reward_function import RewardFunction
from nbllm.settings.checks import Check, function_of

#: Gets the question, the reply and its tokens.
Scoring: TypeAlias = Callable[[Question, str, list[int]], float]

_NUMBER = re.compile(
    r"(?:(?<![\w)])[-−])?[$€£]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)
_NOT_JSON = object()
FREE_REPLY_TOKENS = 256
THINKING_TOKENS = 1024
SHORTEST_PROSE_BYTES = 16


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
    """Compares two JSON values. To Python, true would equal 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)


def field_scores(expected: str | None, reply: str) -> dict[str, bool]:
    """Says whether the reply has each field of an expected JSON object right."""
    wanted = _parsed(expected or "")
    given = _parsed(reply)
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


def is_function(check: Check) -> bool:
    return callable(check) or bool(function_of(check)[1])


def _by_function(function: RewardFunction) -> Scoring:
    def score(question: Question, reply: str, tokens: list[int]) -> float:
        (value,) = function(question, [reply], [tokens])
        if value is None:
            raise function.refusal(question, [None])
        return value

    return score


def scoring_for(check: Check, questions: Sequence[Question], flag: str = "--check") -> Scoring:
    """Whatever can be wrong with a check is found now, before any reply is written."""
    if callable(check) or is_function(check):
        scoring = _by_function(RewardFunction(check, questions, flag))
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
                f"{question.origin} has no reply for {flag} {check} to compare with. "
                "Name its field with --field completion=NAME, or choose another check."
            )
        if check == "number" and _last_number(question.expected) is None:
            raise NbllmError(f"{question.origin}: its reply has no number for {flag} number to compare with.")
    return lambda question, reply, _: float(_COMPARISONS[check](question.expected or "", reply))


def token_limit(check: Check, questions: Sequence[Question], given: int | None) -> int:
    """A reply that must equal the expected one needs little more room. For others it may reason first."""
    longest = max(each.reply_tokens for each in questions)
    may_think = any(each.thought_end for each in questions)
    usual = 2 * longest + 8 if check == "exact" else max(longest, FREE_REPLY_TOKENS)
    return given or max(usual, THINKING_TOKENS * may_think)


def is_prose(text: str) -> bool:
    """Whether it is sentences, and not a label, a number, a tool call or a line of code."""
    text = text.strip()
    if text.startswith(("{", "[", "<", "`")) or len(text.encode()) < SHORTEST_PROSE_BYTES:
        return False
    return bool(re.search(r"\s\S+[.!?](?:\W|$)|[。！？।]", text))
