"""GRPO, as TRL defines it: the model writes several replies to a prompt, and learns from the better ones.

A step trains once on replies that the current weights wrote. So the ratio to the sampling policy is 1, and
nothing is clipped.
"""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbllm import cluster
from nbllm.datasets.chat.questions import Question
from nbllm.dtypes import Array
from nbllm.evaluation.intervals import UnitLosses
from nbllm.evaluation.scoring import Score, TokenLosses
from nbllm.graph import passes
from nbllm.inference.decoder import Decoder
from nbllm.inference.generator import LONG_STRETCH, Generator, slots_for
from nbllm.inference.sampling import Chooser, PolicySampler, greedy_sampler
from nbllm.models.body import Body
from nbllm.models.weights import Tuning, Weights
from nbllm.progress import OnProgress, Progress
from nbllm.text.batches import Batch, Segment, batches_of, in_groups
from nbllm.training.feedback_data import RewardData
from nbllm.training.objectives.base import FeedbackObjective, Judged, Runner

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


@dataclass(frozen=True)
class Rollout(Segment):
    advantage: float


class Group(NamedTuple):
    rewards: Array
    #: Those of its prompt, and of all its replies.
    prompt_tokens: int
    reply_tokens: int


def advantages_of(rewards: Array) -> Array:
    """A reply that has no reward is left out of the comparison."""
    known = rewards[~np.isnan(rewards)]
    if len(set(known.tolist())) < 2:
        return np.zeros(len(rewards))
    return np.asarray(np.nan_to_num((rewards - known.mean()) / (known.std(ddof=1) + LEAST_DEVIATION)))


def _untrained_body(body: Body, has_adapter: bool, context: int) -> Body:
    """It shares every frozen tensor with `body`. Only what trains is there a second time, as it was given."""
    weights = body.weights
    tuning = body.weights.tuning
    ending = f".{UNTRAINED}"
    shared = {name.removesuffix(ending): x for name, x in weights.items() if name not in tuning.trained}
    own = Weights(weights.model, Tuning(tuning.adapters if has_adapter else (), dtype=tuning.dtype), shared)
    untrained = Body(own, body.rows, context, share_prefix=bool(body.sharing_limit))
    for name in sorted(tuning.trained & own.keys()):
        weights.borrow(name + ending, own[name], own)
    return untrained


class Grpo(FeedbackObjective):
    data: RewardData
    varies_in_size = True

    def build(self, cross_entropy: TokenLosses) -> TokenLosses:
        data = self.data
        body = cross_entropy.body
        own_rollouts = math.ceil(data.windows_per_step / cluster.current().size) * data.replies_per_window
        slots = slots_for(body.weights, data.longest_rollout, own_rollouts)
        stretch = min(LONG_STRETCH, data.longest_prompt)
        self._decoder = Decoder(body.weights, data.longest_rollout, stretch, slots)
        graphs = dict(self._decoder.graphs)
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

    def _write(
        self, questions: Sequence[Question], samplers: Sequence[Chooser], runner: Runner
    ) -> list[list[int]]:
        prompts = [question.prompt for question in questions]
        generator = Generator(self._decoder, runner.program)
        return generator.continuations(prompts, samplers, self.data.limit, self.data.tokenizer.end_ids)

    def rollouts(self, done: int, windows: Sequence[int], runner: Runner) -> list[list[list[int]]]:
        """The replies to each. Their random numbers depend only on the seed, the step and the prompt."""
        count = self.data.replies_per_window
        banned = self.data.tokenizer.suppressed_ids
        draws = [(window, number) for window in windows for number in range(count)]
        samplers = [PolicySampler([self.settings.seed, done, *draw], banned) for draw in draws]
        written = self._write([self.data.questions[window] for window, _ in draws], samplers, runner)
        return [written[at : at + count] for at in range(0, len(written), count)]

    def batches(self, done: int, runner: Runner) -> Iterator[Batch]:
        data = self.data
        windows = self.data.own_windows(done)
        trained: list[list[Segment]] = []

        def own_groups() -> list[Group]:
            groups = []
            for window, replies in zip(windows, self.rollouts(done, windows, runner), strict=True):
                question = data.questions[window]
                rewards = data.rewards.of(question, replies, done, data.steps)
                groups.append(Group(rewards, len(question.prompt), sum(map(len, replies))))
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
        """With β, a token's loss gains β · (eᵈ − d − 1) times the ratio. That has the derivative β · d."""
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
        return {
            "reward": float(np.nan_to_num(rewards).mean()),
            "equal_groups": float(np.mean(are_equal)),
            "reply_tokens": self._tokens / len(rewards),
            "tokens_read": prompts + self._tokens - len(rewards),
        }

    def _greedy_rewards(self, numbers: Sequence[int], done: int, runner: Runner) -> dict[int, float]:
        data = self.data
        ranks = cluster.current()
        own = numbers[ranks.rank :: ranks.size]
        questions = [data.held_out_questions[at] for at in own]

        def rewards() -> dict[int, float]:
            replies = self._write(questions, [greedy_sampler(data.tokenizer)] * len(own), runner)
            return dict(zip(own, data.rewards.of_each(questions, replies, done, data.steps), strict=True))

        return {at: reward for of_rank in ranks.on_each(rewards) for at, reward in of_rank.items()}

    def judge(
        self, done: int, runner: Runner, windows: int | None, allowed_seconds: float, on_progress: OnProgress
    ) -> Judged:
        """The loss is minus the reward of the likeliest reply."""
        ranks = cluster.current()
        started = time.monotonic()
        rewards = dict[int, float]()
        total = len(self.data.held_out.first(windows))
        for numbers in in_groups(range(total), self._decoder.slots * ranks.size):
            rewards |= self._greedy_rewards(numbers, done, runner)
            seconds = ranks.agreed(time.monotonic() - started)
            left = seconds / len(rewards) * (total - len(rewards))
            on_progress(Progress(phase="answer", done=len(rewards), total=total, seconds_left=left))
            if seconds > allowed_seconds:
                break
        units = UnitLosses([-rewards[at] for at in range(len(rewards))], [1] * len(rewards))
        return Judged(units, len(rewards), {"reward": 0.0 - units.loss})

    def other_runs(self, batches: int) -> Mapping[str, float]:
        decoder = self._decoder
        data = self.data
        prompts = math.ceil(data.windows_per_step / cluster.current().size)
        passes_a_token = math.ceil(prompts * data.replies_per_window / decoder.slots)
        runs = {decoder.graph_for(decoder.slots): passes_a_token * data.mean_targets}
        if decoder.rows > 1:
            runs["prompt"] = prompts * math.ceil(data.longest_prompt / decoder.rows)
        return runs | ({UNTRAINED: batches} if self._untrained else {})
