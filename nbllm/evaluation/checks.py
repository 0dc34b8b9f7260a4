"""The checks that score a reply, and the answers that they give."""

import importlib.util
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbllm.datasets.chat.questions import Question
from nbllm.errors import NbllmError
from nbllm.evaluation.calls import calls_in
from nbllm.evaluation.key_words import facts_in, has_facts, key_words, subject_words
from nbllm.evaluation.matching import (
    alternatives_in,
    formula_in,
    has_formula,
    has_number,
    has_phrase,
    last_number,
)
from nbllm.evaluation.reward_function import RewardFunction
from nbllm.settings.checks import Check, function_of
from nbllm.text.tokenizer import Tokenizer

#: Gets the question, the reply and its tokens, if they are known. NaN means that the check does not apply.
type Scoring = Callable[[Question, str, list[int] | None], float]

_NOT_JSON = object()
FREE_REPLY_TOKENS = 256
THINKING_TOKENS = 1024
#: A reply may say a fact in a sentence where the expected one is a word.
SPARE_FACT_TOKENS = 32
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
    #: The probability that the model gave to its reply, after any reasoning.
    confidence: float | None = None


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


def _exact(expected: str, reply: str) -> bool:
    return _equal(_parsed(expected), _parsed(reply)) if is_structured(expected) else expected == reply


def _makes_the_calls(expected: str, reply: str) -> bool:
    """The calls may come in any order. Where sentences are expected, any reply without a call is right."""
    made = calls_in(reply)
    wanted = calls_in(expected)
    if not wanted:
        return _exact(expected, reply) or (is_prose(expected) and bool(reply) and not made)
    for call in wanted:
        places = [at for at, each in enumerate(made) if _equal(list(call), list(each))]
        if not places:
            return False
        del made[places[0]]
    return not made


def _tells_the_facts(question: Question, reply: str, subject: set[str]) -> bool:
    """An answer that adds no key word to its question, such as "No", is looked for as it is."""
    for expected in alternatives_in(question.expected or ""):
        facts = facts_in(question.text, expected, subject)
        if has_facts(facts, key_words(reply)) if facts else has_phrase(expected.casefold(), reply.casefold()):
            return True
    return False


def check_for(given: Check | None, questions: Iterable[Question]) -> Check:
    return given or ("tools" if any(each.has_calls for each in questions) else "exact")


#: These look for the expected answer, or for any of several.
_SEARCHES = {"contains": has_phrase, "number": has_number, "math": has_formula}


def is_function(check: Check) -> bool:
    return callable(check) or bool(function_of(check)[1])


def _by_function(function: RewardFunction) -> Scoring:
    def score(question: Question, reply: str, tokens: list[int] | None) -> float:
        (value,) = function(question, [reply], None if tokens is None else [tokens])
        return math.nan if value is None else value

    return score


def _require_comparable(question: Question, check: str, flag: str) -> None:
    if question.expected is None:
        raise NbllmError(
            f"{question.origin} has no reply for {flag} {check} to compare with. "
            "Name its field with --field completion=NAME, or choose another check."
        )
    answers = alternatives_in(question.expected)
    if check == "number" and all(last_number(each) is None for each in answers):
        raise NbllmError(f"{question.origin}: its reply has no number for {flag} number to compare with.")
    if check == "math" and not any(map(formula_in, answers)):
        raise NbllmError(f"{question.origin}: its reply has no formula for {flag} math to compare with.")


def scoring_for(check: Check, questions: Sequence[Question], flag: str = "--check") -> Scoring:
    """Whatever can be wrong with a check is found now, before any reply is written."""
    if callable(check) or is_function(check):
        scoring = _by_function(RewardFunction(check, questions, flag))
        for question in questions[:1]:
            scoring(question, question.expected or question.text, question.prompt or None)
        return scoring
    if check == "json":
        return lambda _, reply, __: float(_parsed(reply) is not _NOT_JSON)
    if check.startswith("regex:"):
        pattern = re.compile(check.removeprefix("regex:"))
        return lambda _, reply, __: float(bool(pattern.search(reply)))
    if check == "math" and not importlib.util.find_spec("math_verify"):
        raise NbllmError(f"{flag} math needs the extra: pip install '.[math]'")
    for question in questions:
        _require_comparable(question, check, flag)
    if check in ("exact", "tools"):
        matches = _exact if check == "exact" else _makes_the_calls
        return lambda question, reply, _: float(matches(question.expected or "", reply))
    if check == "facts":
        subject = subject_words([f"{each.text} {each.expected}" for each in questions])
        return lambda question, reply, _: float(_tells_the_facts(question, reply, subject))
    search = _SEARCHES[check]
    return lambda question, reply, _: float(
        any(search(each, reply) for each in alternatives_in(question.expected or ""))
    )


def token_limits(check: Check, questions: Sequence[Question], given: int | None) -> list[int]:
    """A reply that must equal the expected one needs little more room. For others it may reason first.

    A wrong label may be longer than the right one, so each row has room for most of the others' replies too.
    """
    lengths = np.array([each.reply_tokens for each in questions])
    lengths = np.maximum(lengths, np.quantile(lengths, 0.9, method="lower"))
    usual = 2 * lengths + 8 if check in ("exact", "tools") else np.maximum(lengths, FREE_REPLY_TOKENS)
    if check == "facts":
        usual = 2 * lengths + SPARE_FACT_TOKENS
    may_think = any(each.thought_end for each in questions)
    return [given or max(limit, THINKING_TOKENS * may_think) for limit in usual.tolist()]


def score_of(
    question: Question, tokens: list[int], tokenizer: Tokenizer, scoring: Scoring
) -> tuple[str, float]:
    """Gives a reply's answer and its score. A thought that never ends holds no answer."""
    if question.ends_in_thought(tokens, tokenizer):
        return "", 0.0
    reply = question.answer_in(tokens, tokenizer)
    if question.has_calls or question.tools:
        written = question.written_in(tokens, tokenizer)
        reply = written if calls_in(written) else reply
    return reply, scoring(question, reply, tokens)


def are_shares(scores: Iterable[float]) -> bool:
    return all(0 <= score <= 1 for score in scores)


def spell_score(score: float, is_share: bool, sign: str = "") -> str:
    return f"{score:{sign}.1%}" if is_share else f"{score:{sign}.4g}"


def is_prose(text: str) -> bool:
    """Whether it is sentences, and not a label, a number, a tool call or a line of code."""
    text = text.strip()
    if text.startswith(("{", "[", "<", "`")) or len(text.encode()) < SHORTEST_PROSE_BYTES:
        return False
    return bool(re.search(r"\s\S+[.!?](?:\W|$)|[。！？।]", text))
