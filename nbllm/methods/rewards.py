"""GRPO, as TRL defines it: the model writes several replies to a prompt, and learns from the better ones.

A step trains once on replies that the current weights wrote. So the ratio to the sampling policy is 1, and
nothing is clipped.
"""

import logging
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nbllm import cluster
from nbllm.datasets.chat.questions import Question
from nbllm.datasets.pack.preparation import model_length
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.evaluation.checks import is_function, score_of, scoring_for, token_limits
from nbllm.evaluation.intervals import LEAST_UNITS, Change, Interval, mean_score, paired_difference
from nbllm.evaluation.measures import Measure
from nbllm.evaluation.mistakes import FEW, spread_out
from nbllm.evaluation.reward_function import RewardFunction
from nbllm.formats.snapshot import digest
from nbllm.graph import passes
from nbllm.inference.decoder import Decoder
from nbllm.inference.general import Exchanges
from nbllm.inference.generator import LONG_STRETCH, Generator, slots_for
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.sampling import Chooser, PolicySampler, greedy_sampler
from nbllm.inference.scoring import Score, TokenLosses, UnitLosses
from nbllm.methods.by_sample import BySample, SampleData
from nbllm.models.body import Body
from nbllm.models.weights import Tuning, Weights
from nbllm.progress import OnProgress, Progress
from nbllm.quantizing.calibration import ANSWERED_PROMPTS
from nbllm.runtime.program import Program
from nbllm.settings.checks import Check, function_of, name_of
from nbllm.text.batches import Batch, Segment, batches_of, in_groups
from nbllm.text.tokenizer import Tokenizer
from nbllm.training.data import TrainingData
from nbllm.training.material import Material
from nbllm.training.method import NOTHING_TO_JUDGE, Conclusion, Evidence, Rollouts
from nbllm.training.objective import Objective, Runner
from nbllm.training.replay import is_ordinary_chat
from nbllm.training.run import Run
from nbllm.training.step import Step

log = logging.getLogger(__name__)

#: The graph of the model as it was before training, and the end of its own tensors' names.
UNTRAINED = "untrained"
#: It keeps the advantages finite where the rewards hardly differ.
LEAST_DEVIATION = 1e-4
#: A run has nothing to learn from if so large a share of at least so many groups have equal rewards.
NEARLY_ALL = 0.9
ENOUGH_GROUPS = 20
NOTHING_TO_LEARN = (
    "In {:.0%} of the groups every reply had the same reward, so there is nearly nothing to learn from. "
    "If the replies all fail, reward the steps towards a right one, raise --generations, or first train on "
    "some right replies. If they all pass, use harder prompts."
)
#: A report has so many rollouts of each prompt.
SHOWN_ROLLOUTS = 4


@dataclass(frozen=True, kw_only=True)
class Reward:
    #: The mean reward of the likeliest replies to the held-out prompts, and the latter's 95% interval.
    before: float
    after: float
    interval: Interval | None
    #: The interval of the change, paired by prompt.
    difference_interval: Interval | None
    count: int


class Rewards:
    """The reward of a reply is the weighted sum of the scores that its checks give it."""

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
        scores = [
            weight * np.array(function(question, texts, replies, step, steps), np.float64)
            for function, weight in self._functions
        ]
        for check, weight in self._checks:
            found = [score_of(question, x, self._tokenizer, check)[1] for x in replies]
            scores.append(weight * np.array(found))
        return np.where(np.isnan(scores).all(axis=0), np.nan, np.nansum(scores, axis=0))

    def of_each(
        self, questions: Sequence[Question], replies: Sequence[list[int]], step: int, steps: int
    ) -> list[float]:
        """Scores one reply to each question."""
        pairs = zip(questions, replies, strict=True)
        return [float(self.of(question, [reply], step, steps)[0]) for question, reply in pairs]

    def take_metrics(self) -> list[tuple[str, float]]:
        """Gives what the functions have logged since the last call."""
        logged = [
            (name, value) for each, _ in self._functions for name, x in each.metrics.items() for value in x
        ]
        for function, _ in self._functions:
            function.metrics.clear()
        return logged


class RewardData(SampleData):
    def __init__(self, material: Material, run: Run) -> None:
        settings = run.settings
        questions = material.all_questions
        every = [question for of_corpus in questions for question in of_corpus.values()]
        self.tokenizer = material.tokenizer
        self.replies_per_window = settings.generations
        self.rewards = Rewards(settings.weighted_rewards, every, self.tokenizer)
        #: The most tokens in a reply.
        self.limit = max(
            max(token_limits(check, every, settings.max_tokens)) for check, _ in settings.weighted_rewards
        )
        self.longest_prompt = max(len(question.prompt) for question in every)
        #: The most inputs in a prompt with its reply.
        self.longest_rollout = max(
            self.longest_prompt, min(model_length(material.base.file), self.longest_prompt + self.limit - 1)
        )
        context = max(run.context, self.longest_rollout)
        super().__init__(material.corpora, self.tokenizer.bos, context, run, "Prompts")
        #: There is one question for each window.
        self.questions = [questions[0][x] for x in np.unique(self.training_sequences["sample"])]
        self.held_out_questions = [questions[-1][x] for x in np.unique(self.held_out_sequences["sample"])]

    def _window_length(self) -> int:
        return max(self.longest_rollout, super()._window_length())

    # Nothing tells beforehand where the replies will end, so these three take each to reach the limit.
    @property
    def mean_targets(self) -> float:
        return self.longest_rollout + 1 - self.longest_prompt

    def computed_share(self, rows: int, sharing_limit: int) -> float:
        repeats = 1 / self.replies_per_window if sharing_limit else 1
        return (self.mean_targets + repeats * (self.longest_prompt - 1)) / self.window_length

    def tokens_trained(self, steps: int) -> int:
        return int(steps * self.windows_per_step * self.replies_per_window * self.mean_targets)


@dataclass(frozen=True)
class Rollout(Segment):
    advantage: float


class Group(NamedTuple):
    rewards: Array
    #: The tokens of its prompt, and of all its replies.
    prompt_tokens: int
    reply_tokens: int
    #: The names and values that the functions gave to `log_metric`.
    metrics: list[tuple[str, float]]


def _mean_of_known(rewards: Sequence[float]) -> float:
    return statistics.fmean([reward for reward in rewards if not math.isnan(reward)] or [0])


def advantages_of(rewards: Array) -> Array:
    """A reply that has no reward is left out of the comparison."""
    known = rewards[~np.isnan(rewards)]
    if len(set(known.tolist())) < 2:
        return np.zeros(len(rewards))
    return np.asarray(np.nan_to_num((rewards - known.mean()) / (known.std(ddof=1) + LEAST_DEVIATION)))


def _untrained_body(body: Body, has_adapter: bool, context: int) -> Body:
    """Builds the model as it was given, sharing every frozen tensor with `body`."""
    weights = body.weights
    tuning = body.weights.tuning
    ending = f".{UNTRAINED}"
    shared = {name.removesuffix(ending): x for name, x in weights.items() if name not in tuning.trained}
    own = Weights(weights.model, Tuning(tuning.adapters if has_adapter else (), dtype=tuning.dtype), shared)
    untrained = Body(own, body.rows, context, share_prefix=bool(body.sharing_limit))
    for name in sorted(tuning.trained & own.keys()):
        weights.borrow(name + ending, own[name], own)
    return untrained


class _Policy(Objective):
    """Samples each step's replies, and weighs their tokens by their advantages."""

    data: RewardData
    varies_in_size = True

    def build(self, cross_entropy: TokenLosses) -> TokenLosses:
        data = self.data
        body = cross_entropy.body
        own_rollouts = math.ceil(data.windows_per_step / cluster.current().size) * data.replies_per_window
        slots = slots_for(body.weights, data.longest_rollout, own_rollouts)
        stretch = min(LONG_STRETCH, data.longest_prompt)
        self.decoder = Decoder(body.weights, data.longest_rollout, stretch, slots)
        graphs = dict(self.decoder.graphs)
        self._untrained: TokenLosses | None = None
        if self.settings.beta:
            self._untrained = TokenLosses(_untrained_body(body, bool(self.settings.lora), data.context))
            self.at_head += self._untrained.at_head
            self.reads_losses = True
            graphs[UNTRAINED] = self._untrained.graph
        self.graphs = {name: passes.in_training(graph) for name, graph in graphs.items()}
        #: For each of the first groups since the run began or resumed, whether its rewards were equal.
        self._were_equal: list[bool] = []
        return cross_entropy

    def write(
        self, questions: Sequence[Question], samplers: Sequence[Chooser], runner: Runner
    ) -> list[list[int]]:
        prompts = [question.prompt for question in questions]
        generator = Generator(self.decoder, runner.program)
        return generator.continuations(prompts, samplers, self.data.limit, self.data.tokenizer.end_ids)

    def rollouts(self, done: int, windows: Sequence[int], runner: Runner) -> list[list[list[int]]]:
        """Samples replies to each window, with random numbers from the seed, the step and the prompt."""
        count = self.data.replies_per_window
        banned = self.data.tokenizer.suppressed_ids
        draws = [(window, number) for window in windows for number in range(count)]
        samplers = [PolicySampler([self.settings.seed, done, *draw], banned) for draw in draws]
        written = self.write([self.data.questions[window] for window, _ in draws], samplers, runner)
        return [written[at : at + count] for at in range(0, len(written), count)]

    def batches(self, done: int, runner: Runner) -> Iterator[Batch]:
        data = self.data
        windows = self.data.own_windows(done)
        trained: list[list[Segment]] = []

        def own_groups() -> list[Group]:
            groups = []
            data.rewards.take_metrics()  # those are of held-out replies
            for window, replies in zip(windows, self.rollouts(done, windows, runner), strict=True):
                question = data.questions[window]
                rewards = data.rewards.of(question, replies, done, data.steps)
                metrics = data.rewards.take_metrics()
                groups.append(Group(rewards, len(question.prompt), sum(map(len, replies)), metrics))
                advantages = zip(replies, advantages_of(rewards).tolist(), strict=True)
                rollouts = [
                    Rollout(**vars(Segment.of_reply(question.prompt, x)), advantage=a) for x, a in advantages
                ]
                trained.append([each for each in rollouts if each.advantage or self._untrained])
            return groups

        self._groups = [group for of_rank in cluster.current().on_each(own_groups) for group in of_rank]
        self._untrained_losses: dict[Batch, Array] = {}
        self._loss = 0.0
        self._tokens = sum(group.reply_tokens for group in self._groups)
        for batch in batches_of(trained, runner.rows, runner.sharing_limit):
            if self._untrained:
                self._untrained_losses[batch] = self._untrained.run(runner.program, UNTRAINED, batch)[0]
            yield batch

    def weights(self, done: int, batch: Batch, runner: Runner) -> Array:
        """A token's loss gains β · (eᵈ − d − 1) times the ratio. That has the derivative β · d."""
        rollouts = [each for each in batch.segments if isinstance(each, Rollout)]
        weights = np.repeat([each.advantage for each in rollouts], [each.scored.sum() for each in rollouts])
        self._loss -= float(weights.sum()) / self._tokens
        if beta := self.settings.beta:
            distances = runner.losses(batch) - self._untrained_losses.pop(batch)
            self._loss += beta * float((np.expm1(distances) - distances).sum()) / self._tokens
            weights = weights + beta * distances
        return np.asarray(weights / self._tokens)

    def loss(self, score: Score) -> float:
        return sum(cluster.current().gather(self._loss))

    def figures(self) -> Mapping[str, float]:
        rewards = np.concatenate([group.rewards for group in self._groups])
        are_equal = [not advantages_of(group.rewards).any() for group in self._groups]
        if len(self._were_equal) < ENOUGH_GROUPS:
            self._were_equal += are_equal
            if len(self._were_equal) >= ENOUGH_GROUPS and (share := np.mean(self._were_equal)) >= NEARLY_ALL:
                log.warning("%s", NOTHING_TO_LEARN.format(share))
        prompts = sum(group.prompt_tokens * len(group.rewards) for group in self._groups)
        metrics = defaultdict(list)
        for group in self._groups:
            for name, value in group.metrics:
                metrics[f"logged_{name}"].append(value)
        return {name: statistics.fmean(values) for name, values in metrics.items()} | {
            "reward": _mean_of_known(rewards.tolist()),
            "equal_groups": float(np.mean(are_equal)),
            "reply_tokens": self._tokens / len(rewards),
            "tokens_read": prompts + self._tokens - len(rewards),
        }

    def other_runs(self, batches: int) -> Mapping[str, float]:
        decoder = self.decoder
        data = self.data
        prompts = math.ceil(data.windows_per_step / cluster.current().size)
        passes_a_token = math.ceil(prompts * data.replies_per_window / decoder.slots)
        runs = {decoder.graph_for(decoder.slots): passes_a_token * data.mean_targets}
        if decoder.rows > 1:
            runs["prompt"] = prompts * math.ceil(data.longest_prompt / decoder.rows)
        return runs | ({UNTRAINED: batches} if self._untrained else {})


def _measure_of(rewards: Sequence[float]) -> Measure:
    """The loss is minus the reward of the likeliest reply."""
    filled = np.nan_to_num(rewards, nan=_mean_of_known(rewards))
    losses = UnitLosses((-filled).tolist(), [1] * len(rewards))
    figures = {"objective": losses.loss, "reward": 0.0 - losses.loss}
    skipped = np.flatnonzero(np.isnan(rewards)).tolist()
    return Measure({"objective": losses}, len(rewards), figures, skipped=skipped)


def _rewards_in(measures: Sequence[Measure]) -> list[list[float]]:
    """Gives each measure's rewards, for the prompts that have one in all of them."""
    skipped = [at for each in measures for at in each.skipped]
    return [(0.0 - np.delete(each.units["objective"].sums, skipped)).tolist() for each in measures]


class Grpo(BySample):
    asks_for = "last reply"
    lora_rate_share = 0.2
    full_rate_share = 1.0
    default_beta = 0.0
    default_samples = 4
    gained = "reward"
    measures_exactly = False  # replies during the run are written with a training step's products
    can_overfit = False
    improvement = "raised the held-out reward"
    progress_figures = "loss", "accuracy", "reward"
    main_chart = "reward", "val_reward"
    charts: ClassVar = {"Groups with equal rewards, %": "equal_groups", "Tokens in a reply": "reply_tokens"}

    data: RewardData

    @classmethod
    def learns_a_style(cls, material: Material) -> bool:
        questions = material.all_questions[0].values()
        expected = [each.expected for each in questions if each.expected is not None]
        return is_ordinary_chat([list(each.prompt) for each in questions], expected)

    def prepare(self, material: Material, mixed: Exchanges | None, state: Mapping[str, Any]) -> TrainingData:
        return RewardData(material, self.run)

    def objective(self) -> Objective:
        return _Policy(self.data, self.settings)

    def contents(self) -> dict[str, str | None]:
        """A function counts by its name alone, so that one that has failed can be mended."""
        rewards = self.settings.weighted_rewards
        names = [function_of(name)[1] or name for name in (name_of(check) for check, _ in rewards)]
        weights = [float(weight) for _, weight in rewards]
        return {"the choice of rewards (or -n)": digest(names, weights, self.data.limit)}

    def _rewards(self, questions: Sequence[Question], replies: Sequence[list[int]], done: int) -> list[float]:
        return self.data.rewards.of_each(questions, replies, done, self.data.steps)

    def _greedy_rewards(
        self, policy: _Policy, runner: Runner, numbers: Sequence[int], done: int
    ) -> dict[int, float]:
        ranks = cluster.current()
        own = numbers[ranks.rank :: ranks.size]
        questions = [self.data.held_out_questions[at] for at in own]

        def rewards() -> dict[int, float]:
            replies = policy.write(questions, [greedy_sampler(self.tokenizer)] * len(own), runner)
            return dict(zip(own, self._rewards(questions, replies, done), strict=True))

        return {at: reward for of_rank in ranks.on_each(rewards) for at, reward in of_rank.items()}

    def measure_in_training(
        self,
        step: Step,
        program: Program,
        windows: Windows,
        done: int,
        allowed_seconds: float,
        on_progress: OnProgress,
    ) -> Measure:
        policy = step.objective
        assert isinstance(policy, _Policy)
        ranks = cluster.current()
        started = time.monotonic()
        rewards = dict[int, float]()
        for numbers in in_groups(range(len(windows)), policy.decoder.slots * ranks.size):
            rewards |= self._greedy_rewards(policy, step.runner(program), numbers, done)
            seconds = ranks.agreed(time.monotonic() - started)
            left = seconds / len(rewards) * (len(windows) - len(rewards))
            on_progress(Progress(phase="answer", done=len(rewards), total=len(windows), seconds_left=left))
            if seconds > allowed_seconds:
                break
        return _measure_of([rewards[at] for at in range(len(rewards))])

    def measure(
        self, model: LoadedModel, windows: Windows, done: int, on_progress: OnProgress | None
    ) -> Measure:
        questions = self.data.held_out_questions[: len(windows)]
        replies = model.write_replies(
            [each.prompt for each in questions], self.data.limit, on_progress=on_progress
        )
        return _measure_of(self._rewards(questions, replies, done))

    def describe(self, measure: Measure) -> str:
        return f"reward {measure.figures['reward']:.4g}"

    def describe_rise(self, rise: Change) -> str:
        return f"a held-out reward of {0 - rise.loss_before:.4g}, and {0 - rise.loss:.4g} at the end"

    def conclude(self, evidence: Evidence) -> Conclusion:
        equal = statistics.fmean(evidence.history.by_step("equal_groups").values() or [0])
        remarks = [NOTHING_TO_LEARN.format(equal)] if equal >= NEARLY_ALL else []
        if evidence.measures is None:
            return Conclusion(NOTHING_TO_JUDGE, advice=remarks)
        before, after = _rewards_in(evidence.measures)
        if not after:
            return Conclusion("No reward applies to a held-out prompt.", advice=remarks)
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
        headline = f"Reward: {reward.before:.3g} before, {mean:.3g} after{bounds}, on {prompts}."
        advice = [] if verdict == "better" else remarks
        if difference_interval is None:
            advice.append(f"An interval needs {LEAST_UNITS} held-out prompts. Raise -val-split.")
        elif verdict == "better":
            advice.append("Read some replies, as a model can earn a reward in a way that you did not mean.")
        return Conclusion(headline, verdict, advice=advice, fields={"reward": reward})

    def _sampled(
        self, model: LoadedModel, questions: Sequence[Question], on_progress: OnProgress | None = None
    ) -> list[list[int]]:
        banned = self.tokenizer.suppressed_ids
        samplers = [PolicySampler([self.settings.seed, number], banned) for number in range(len(questions))]
        return model.write_replies(
            [each.prompt for each in questions], self.data.limit, samplers, on_progress
        )

    def rollouts(self, before: LoadedModel, after: LoadedModel, done: int) -> list[Rollouts]:
        """Samples as in training, for held-out prompts if there are any."""
        questions = self.data.held_out_questions or self.data.questions
        asked = [
            questions[at] for at in spread_out(range(len(questions)), FEW) for _ in range(SHOWN_ROLLOUTS)
        ]
        scored = []
        for model in (before, after):
            replies = self._sampled(model, asked)
            scored.append(
                list(
                    zip(map(self.tokenizer.decode, replies), self._rewards(asked, replies, done), strict=True)
                )
            )
        return [
            Rollouts(asked[at].text, *(each[at : at + SHOWN_ROLLOUTS] for each in scored))
            for at in range(0, len(asked), SHOWN_ROLLOUTS)
        ]

    def rounding_windows(self, tuned: LoadedModel, on_progress: OnProgress | None) -> Windows:
        """The data has no replies, so the tuned model writes some."""
        questions = self.data.questions
        asked = [questions[at] for at in spread_out(range(len(questions)), ANSWERED_PROMPTS)]
        replies = self._sampled(tuned, asked, on_progress)
        exchanges = Exchanges([(x.prompt, reply) for x, reply in zip(asked, replies, strict=True)])
        return Windows.packed(
            exchanges, exchanges.sequences, self.tokenizer.bos, self.data.context, self.data.context
        )

    def gain(self, base: Measure, tuned: Measure) -> float | None:
        return tuned.figures["reward"] - base.figures["reward"]

    def compared(self, output: str, base: Measure, unrounded: Measure, written: Measure) -> str:
        ours = written.figures["reward"]
        theirs = unrounded.figures["reward"]
        return f"{output} earns a held-out reward of {ours:.3g}, against {theirs:.3g} before rounding."
