"""The reward of a reply: the weighted sum of the scores that its checks give it."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from nbllm.datasets.chat.questions import Question
from nbllm.dtypes import Array
from nbllm.evaluation.checks import is_function, scoring_for
from nbllm.evaluation.reward_function import RewardFunction
from nbllm.settings.checks import Check
from nbllm.text.tokenizer import Tokenizer


class Rewards:
    def __init__(
        self, weighted: Sequence[tuple[Check, float]], questions: Sequence[Question], tokenizer: Tokenizer
    ) -> None:
        self._tokenizer = tokenizer
        self._functions = [
            (RewardFunction(check, questions, "--reward"), x) for check, x in weighted if is_function(check)
        ]
        self._checks = [
            (scoring_for(check, questions, "--reward"), x) for check, x in weighted if not is_function(check)
        ]

    def of(self, question: Question, replies: Sequence[list[int]], step: int, steps: int) -> Array:
        """NaN stands for a reply that no check applies to.

        A function gets all that was written, as in TRL. Other checks get the answer without the reasoning.
        """
        texts = list(map(self._tokenizer.decode, replies))
        state = SimpleNamespace(global_step=step, max_steps=steps)
        scores = [
            weight * np.array(function(question, texts, replies, trainer_state=state), np.float64)
            for function, weight in self._functions
        ]
        for check, weight in self._checks:
            found = [check(question, question.answer_in(x, self._tokenizer), x) for x in replies]
            scores.append(weight * np.array(found))
        return np.where(np.isnan(scores).all(axis=0), np.nan, np.nansum(scores, axis=0))

    def of_each(
        self, questions: Sequence[Question], replies: Sequence[list[int]], step: int, steps: int
    ) -> list[float]:
        """Of one reply to each question. One that no check applies to has 0."""
        pairs = zip(questions, replies, strict=True)
        return [float(np.nan_to_num(self.of(question, [reply], step, steps)[0])) for question, reply in pairs]
