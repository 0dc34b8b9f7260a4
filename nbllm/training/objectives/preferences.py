"""DPO, ORPO and KTO, as TRL defines them. Each is a function of the log-likelihoods of whole replies."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nbllm import cluster
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.evaluation.intervals import UnitLosses
from nbllm.evaluation.preferences import Likelihoods, implicit_rewards, margins_of, pairs_among, ranked_share
from nbllm.evaluation.scoring import Score, TokenLosses, score_windows
from nbllm.graph import passes
from nbllm.progress import OnProgress
from nbllm.text.batches import Batch, Segment, batches_of
from nbllm.training.feedback_data import PreferenceData
from nbllm.training.objectives.base import FeedbackObjective, Judged, Runner

#: The forward graph with a training step's products, so that the untrained model equals its reference.
LIKELIHOODS = "likelihoods"
#: The odds of a reply that is certain would be infinite.
HIGHEST_MEAN = -1e-7


@dataclass(frozen=True)
class Reply(Segment):
    row: int


def _softplus(x: Array) -> Array:
    """−log σ(−x)."""
    return np.asarray(np.logaddexp(0, x))


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-_softplus(-x)))


def _interleaved(chosen: Array, rejected: Array) -> Array:
    return np.column_stack([chosen, rejected]).ravel()


class Preference(FeedbackObjective):
    data: PreferenceData
    reads_losses = True
    has_reference = True
    #: The replies that one term of the loss is about.
    replies_per_term = 2

    @property
    def beta(self) -> float:
        return self.settings.beta or 0.0

    @abstractmethod
    def terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> tuple[Array, Array]:
        """The loss's terms, and the derivative of their sum by each reply's log-likelihood."""

    def build(self, cross_entropy: TokenLosses) -> TokenLosses:
        if self.has_reference:
            self.graphs[LIKELIHOODS] = passes.in_training(cross_entropy.graph)
        return cross_entropy

    def _group(self, window: int) -> list[Segment]:
        return [Reply(**vars(self.data.reply(row)), row=row) for row in self.data.training.rows_of([window])]

    def _own_rows(self, done: int) -> list[int]:
        return self.data.training.rows_of(self.data.own_windows(done))

    def _own_groups(self, done: int) -> list[list[Segment]]:
        return list(map(self._group, self.data.own_windows(done)))

    def _likelihoods(self, groups: Sequence[Sequence[Segment]], runner: Runner) -> list[float]:
        sums: list[float] = []
        for batch in batches_of(groups, runner.rows, runner.sharing_limit):
            sums += Likelihoods.of_segments(runner.score(batch, LIKELIHOODS)[0], batch.segments).sums.tolist()
        return sums

    def reference_of(self, done: int, runner: Runner) -> dict[int, list[float]]:
        """For this rank's rows of a step, in the very batches that the step will have."""
        own = self._likelihoods(self._own_groups(done), runner)
        return {row: [value] for row, value in zip(self._own_rows(done), own, strict=True)}

    def batches(self, done: int, runner: Runner) -> Iterator[Batch]:
        self._rows = self.data.training.rows_of(self.data.windows_of_step(done))
        self._loss = 0.0
        self._rewards = dict[int, float]()
        return batches_of(self._own_groups(done), runner.rows, runner.sharing_limit)

    def weights(self, done: int, batch: Batch, runner: Runner) -> Array:
        segments = Likelihoods.of_segments(runner.losses(batch), batch.segments)
        is_reply = np.array([isinstance(segment, Reply) for segment in batch.segments])
        rows = [segment.row for segment in batch.segments if isinstance(segment, Reply)]
        reference = np.array([self.data.reference[row][0] for row in rows]) if self.has_reference else None
        rewards = implicit_rewards(segments[is_reply], reference, self.beta)
        losses, slopes = self.terms(segments[is_reply], rewards, self.data.is_rejected[rows])
        if self.has_reference and self.data.imitates_chosen:
            # The loss is content if both replies grow unlikely, and what takes their place is often broken.
            # So each chosen reply's mean cross-entropy is added, as in Pang and others (2024).
            is_chosen = ~self.data.is_rejected[rows]
            slopes = slopes - is_chosen / segments[is_reply].tokens
        count = len(self._rows) // self.replies_per_term
        self._loss += float(losses.sum()) / count
        self._rewards.update(zip(rows, rewards.tolist(), strict=True))
        by_segment = np.zeros(len(is_reply))
        by_segment[is_reply] = -slopes / count  # a token's loss is minus its log-likelihood
        return np.repeat(by_segment, segments.tokens)

    def loss(self, score: Score) -> float:
        return sum(cluster.current().gather(self._loss))

    def figures(self) -> Mapping[str, float]:
        rewards = {
            row: x for of_rank in cluster.current().gather(self._rewards) for row, x in of_rank.items()
        }
        pairs = pairs_among(list(map(self.data.reply, self._rows)), self.data.is_rejected[self._rows])
        return _ranking(np.array([rewards[row] for row in self._rows]), pairs)

    def _held_out_terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> Array:
        return self.terms(now, rewards, is_rejected)[0]

    def judge(
        self, done: int, runner: Runner, windows: int | None, allowed_seconds: float, on_progress: OnProgress
    ) -> Judged:
        data = self.data
        asked = self.data.held_out.first(windows)
        scored = score_windows(
            runner.cross_entropy, runner.program, asked, "held-out", on_progress, allowed_seconds
        )
        now = Likelihoods.of_scored(scored)
        if done == 0:
            data.held_out_reference = now.sums.tolist()
        if len(data.held_out_reference) != len(now.sums):
            raise NbllmError("The checkpoint is damaged: its scores are of other windows.")
        rewards = implicit_rewards(
            now, np.array(data.held_out_reference) if self.has_reference else None, self.beta
        )
        losses = self._held_out_terms(now, rewards, data.held_out_is_rejected[: len(rewards)])
        figures = _ranking(rewards, data.held_out_pairs(scored.windows))
        return Judged(UnitLosses(losses.tolist(), [1] * len(losses)), len(scored.windows), figures)


def _ranking(rewards: Array, pairs: Array) -> dict[str, float]:
    margins = margins_of(rewards, pairs)
    return {"ranked": ranked_share(margins), "margin": float(margins.mean())} if len(pairs) else {}


class Dpo(Preference):
    """−log σ(r_chosen − r_rejected), where r = β · log(likelihood / the reference's)."""

    def terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> tuple[Array, Array]:
        margins = rewards[0::2] - rewards[1::2]
        slopes = self.beta * _sigmoid(-margins)
        return _softplus(-margins), _interleaved(-slopes, slopes)


class Orpo(Preference):
    """The chosen side's cross-entropy, with its prompt's, − β · log σ(o_chosen − o_rejected).

    A reply's o is its log odds, log(p / (1 − p)), where log p is the mean over its tokens.
    """

    has_reference = False

    def terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> tuple[Array, Array]:
        means = np.minimum(now.means, HIGHEST_MEAN)
        misses = -np.expm1(means)
        odds = means - np.log(misses)
        margins = odds[0::2] - odds[1::2]
        slopes = self.beta * _sigmoid(-margins)
        return self.beta * _softplus(-margins), _interleaved(-slopes, slopes) / (misses * now.tokens)

    def _group(self, window: int) -> list[Segment]:
        """The prompt's tokens are targets of a segment of their own, whose rows both replies can share."""
        replies = super()._group(window)
        prompt = replies[0].prompt
        return [Segment(prompt, np.ones(len(prompt) - 1, bool)), *replies] if len(prompt) > 1 else replies

    def _is_imitated(self, segment: Segment) -> bool:
        return not (isinstance(segment, Reply) and self.data.is_rejected[segment.row])

    def batches(self, done: int, runner: Runner) -> Iterator[Batch]:
        segments = (each for window in self.data.windows_of_step(done) for each in self._group(window))
        self._imitated_tokens = sum(int(each.scored.sum()) for each in filter(self._is_imitated, segments))
        return super().batches(done, runner)

    def weights(self, done: int, batch: Batch, runner: Runner) -> Array:
        is_imitated = np.concatenate([np.full(x.scored.sum(), self._is_imitated(x)) for x in batch.segments])
        shares = is_imitated / self._imitated_tokens
        self._loss += float(shares @ runner.losses(batch))
        return np.asarray(shares + super().weights(done, batch, runner))

    def _held_out_terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> Array:
        return np.asarray(self.terms(now, rewards, is_rejected)[0] - now.means[0::2])


class Kto(Preference):
    """1 − σ(r − β·z) for a good reply and 1 − σ(β·z − r) for a bad one, with r as in DPO.

    The baseline z estimates how far the model has moved, from replies that are given the wrong prompts.
    """

    replies_per_term = 1
    _baseline = 0.0

    def terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> tuple[Array, Array]:
        signs = np.where(is_rejected, -1, 1)
        values = _sigmoid(signs * (rewards - self.beta * self._baseline))
        return 1 - values, -signs * self.beta * values * (1 - values)

    def _mismatched(self, done: int, runner: Runner) -> list[float]:
        rows_of = self.data.training.rows_of
        groups = [list(map(self.data.mismatched, rows_of([at]))) for at in self.data.own_windows(done)]
        return self._likelihoods(groups, runner)

    def reference_of(self, done: int, runner: Runner) -> dict[int, list[float]]:
        reference = super().reference_of(done, runner)
        for values, mismatched in zip(reference.values(), self._mismatched(done, runner), strict=True):
            values.append(mismatched)
        return reference

    def batches(self, done: int, runner: Runner) -> Iterator[Batch]:
        before = [self.data.reference[row][-1] for row in self._own_rows(done)]
        ratios = np.concatenate(cluster.current().gather(np.subtract(self._mismatched(done, runner), before)))
        self._baseline = max(0.0, float(ratios.mean()))
        return super().batches(done, runner)

    def _held_out_terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> Array:
        self._baseline = 0.0  # or the held-out loss would depend on the last step's replies
        return super()._held_out_terms(now, rewards, is_rejected)

    def other_runs(self, batches: int) -> Mapping[str, float]:
        return {LIKELIHOODS: batches}
