"""The reward on the held-out prompts before a run and after it, and some rollouts to read."""

import functools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from nbllm.datasets.chat.questions import Question
from nbllm.datasets.pack.windows import Windows
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.intervals import LEAST_UNITS, mean_score, paired_difference
from nbllm.inference.answering import write_replies
from nbllm.inference.general import Exchanges
from nbllm.inference.sampling import Chooser, PolicySampler
from nbllm.summary.feedback import NOTHING_TO_JUDGE, UNCLEAR, HeldOutFeedback, MainVerdict, Reward
from nbllm.summary.mistakes import FEW, spread_out
from nbllm.training.feedback_data import RewardData
from nbllm.training.objectives.rewards import NEARLY_ALL, NOTHING_TO_LEARN

#: The tuned model answers so many of the training prompts, to be rounded with.
ROUNDING_PROMPTS = 192
#: A report has so many rollouts of each prompt.
SHOWN_ROLLOUTS = 4
_VERDICTS = {
    "better": "Verdict: better. The model's replies earn more than they did.",
    "worse": "Verdict: worse. The model's replies earn less than they did.",
    "unclear": UNCLEAR,
}


class SampledGroup(NamedTuple):
    prompt: str
    #: Each reply with its reward.
    before: list[tuple[str, float]]
    after: list[tuple[str, float]]


class HeldOutRewards(HeldOutFeedback):
    gained = "reward"

    @property
    def _data(self) -> RewardData:
        assert isinstance(self._inputs.data, RewardData)
        return self._inputs.data

    @functools.cached_property
    def _earned(self) -> dict[str, list[float]]:
        return {}

    def _written(
        self, model: Candidate, questions: Sequence[Question], samplers: Sequence[Chooser] | None = None
    ) -> list[list[int]]:
        data = self._data
        prompts = [question.prompt for question in questions]
        settings = self._models.settings
        return write_replies(
            model, prompts, data.limit, data.tokenizer, settings, samplers, self._on_progress
        )

    def _samplers(self, count: int) -> list[PolicySampler]:
        seed = self._inputs.settings.seed
        banned = self._data.tokenizer.suppressed_ids
        return [PolicySampler([seed, number], banned) for number in range(count)]

    def _rewards_of(self, questions: Sequence[Question], replies: Sequence[list[int]]) -> list[float]:
        return self._data.rewards.of_each(questions, replies, self._history.steps, self._data.steps)

    def _rewards(self, model: Candidate) -> list[float]:
        if model.name not in self._earned:
            questions = self._data.held_out_questions[: len(self._windows)]
            self._earned[model.name] = self._rewards_of(questions, self._written(model, questions))
        return self._earned[model.name]

    def verdict(self) -> MainVerdict:
        equal = statistics.fmean(self._history.by_step("equal_groups").values() or [0])
        remarks = [NOTHING_TO_LEARN.format(equal)] if equal >= NEARLY_ALL else []
        if not self._windows:
            return MainVerdict([NOTHING_TO_JUDGE, *remarks])
        before = self._rewards(self._models.before)
        after = self._rewards(self._models.after)
        mean, interval = mean_score(after)
        _, difference_interval, verdict = paired_difference(before, after)
        reward = Reward(
            before=statistics.fmean(before),
            after=mean,
            interval=interval,
            difference_interval=difference_interval,
            count=len(after),
        )
        bounds = " (95% interval {:.3g} to {:.3g})".format(*interval) if interval else ""
        prompts = f"{len(after):,} held-out prompt{'' if len(after) == 1 else 's'}"
        findings = [f"Reward: {reward.before:.3g} before, {mean:.3g} after{bounds}, on {prompts}."]
        if difference_interval is None:
            findings.append(
                f"Verdict: unclear. An interval needs {LEAST_UNITS} held-out prompts. Raise -val-split."
            )
        else:
            findings.append(_VERDICTS[verdict])
        return MainVerdict(findings + ([] if verdict == "better" else remarks), verdict, reward=reward)

    def sampled_groups(self) -> list[SampledGroup]:
        """They are sampled as in training, for held-out prompts if there are any."""
        data = self._data
        groups = []
        questions = data.held_out_questions or data.questions
        asked = [
            questions[at] for at in spread_out(range(len(questions)), FEW) for _ in range(SHOWN_ROLLOUTS)
        ]
        rollouts = []
        for model in (self._models.before, self._models.after):
            replies = self._written(model, asked, self._samplers(len(asked)))
            rewards = self._rewards_of(asked, replies)
            rollouts.append(list(zip(map(data.tokenizer.decode, replies), rewards, strict=True)))
        for at in range(0, len(asked), SHOWN_ROLLOUTS):
            groups.append(
                SampledGroup(asked[at].text, *(each[at : at + SHOWN_ROLLOUTS] for each in rollouts))
            )
        return groups

    def rounding_windows(self, tuned: Candidate) -> Windows:
        """The data has no replies, so the tuned model writes some."""
        data = self._data
        asked = [data.questions[at] for at in spread_out(range(len(data.questions)), ROUNDING_PROMPTS)]
        replies = self._written(tuned, asked, self._samplers(len(asked)))
        exchanges = Exchanges([(x.prompt, reply) for x, reply in zip(asked, replies, strict=True)])
        return Windows.packed(exchanges, exchanges.sequences, data.tokenizer.bos, data.context, data.context)

    def gain(self, model: Candidate) -> float | None:
        if not self._windows:
            return None
        return statistics.fmean(self._rewards(model)) - statistics.fmean(self._rewards(self._models.before))

    def compared(self, unrounded: Candidate, written: Candidate) -> str:
        ours = statistics.fmean(self._rewards(written))
        theirs = statistics.fmean(self._rewards(unrounded))
        return f"{written.name} earns a held-out reward of {ours:.3g}, against {theirs:.3g} before rounding."
