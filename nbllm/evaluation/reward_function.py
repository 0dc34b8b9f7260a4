"""Calls a user's function that scores replies, in the way that TRL calls a reward function."""

import asyncio
import inspect
import numbers
import os
import reprlib
import runpy
from collections.abc import Callable, Sequence
from typing import Any

from nbllm.datasets.chat.questions import Question
from nbllm.errors import NbllmError, RewardError
from nbllm.settings.checks import Check, function_of, name_of

#: The sums and squares of larger scores could overflow.
LARGEST_SCORE = 1e30


def _loaded(check: str, flag: str) -> Callable[..., Any]:
    path, name = function_of(check)
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises for a name that is too long)
        raise NbllmError(f"{flag} {check}: there is no file {path}.")
    try:
        function = runpy.run_path(path).get(name)
    except (Exception, SystemExit) as error:
        raise NbllmError(f"{flag} {check}: loading {path} raised {type(error).__name__}: {error}") from None
    if not callable(function):
        raise NbllmError(f"{flag} {check}: {path} has no function {name}.")
    return function  # type: ignore[no-any-return]


def _to_python(value: Any) -> Any:
    """Converts NumPy and PyTorch values to lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_score(value: Any) -> bool:
    return isinstance(value, numbers.Real) and -LARGEST_SCORE <= float(value) <= LARGEST_SCORE


class RewardFunction:
    """A call has the replies to one row, so that an error can name it."""

    def __init__(self, check: Check, questions: Sequence[Question], flag: str) -> None:
        self._function = check if callable(check) else _loaded(check, flag)
        self._name = name_of(check)
        self._columns = dict.fromkeys(key for each in questions for key in each.record if key != "prompt")
        self._parameters = inspect.signature(self._function).parameters
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())

    def __call__(
        self, question: Question, replies: Sequence[str], tokens: Sequence[list[int]], **more: Any
    ) -> list[float | None]:
        """Scores the replies, with None for one that the function does not apply to."""
        row = {key: question.record.get(key) for key in self._columns}
        row["prompts"] = question.messages if question.is_conversational else question.text
        arguments = more | {key: [value] * len(replies) for key, value in row.items()}
        arguments |= {"completions": list(replies), "completion_ids": list(map(list, tokens))}
        if question.is_conversational:
            arguments["completions"] = [[{"role": "assistant", "content": reply}] for reply in replies]
        taken = {key: x for key, x in arguments.items() if self._takes_any or key in self._parameters}
        try:
            result = self._function(**taken)
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
        except (Exception, SystemExit) as error:
            raise RewardError(
                f"{question.origin}: {self._name} raised {type(error).__name__}: {error}."
            ) from None
        values = (
            list(map(_to_python, _to_python(result))) if isinstance(_to_python(result), list | tuple) else []
        )
        if len(values) != len(replies) or not all(x is None or _is_score(x) for x in values):
            raise self.refusal(question, result)
        return [None if value is None else float(value) for value in values]

    def refusal(self, question: Question, result: Any) -> RewardError:
        return RewardError(
            f"{question.origin}: {self._name} returned {reprlib.repr(result)}. "
            "It must return a list with one finite number for each completion."
        )
