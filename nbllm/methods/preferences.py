"""DPO, ORPO and KTO, as TRL defines them. Each is a function of the log-likelihoods of whole replies.

The untrained model scores every reply once before the first step, so no run holds a second model.
"""

import itertools
import logging
import math
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import ArrayLike

from nbllm import cluster
from nbllm.datasets.chat.samples import BATCH_RECORDS
from nbllm.datasets.notices import RecordError, Tally
from nbllm.datasets.pack.windows import Windows
from nbllm.datasets.read.files import DataFile
from nbllm.datasets.read.layouts import format_of, records_of
from nbllm.dtypes import Array
from nbllm.errors import NbllmError, NotFiniteError, SettingError
from nbllm.evaluation.intervals import Change, Interval, Verdict, describe_change, wilson_interval
from nbllm.evaluation.measures import Measure
from nbllm.graph import passes
from nbllm.inference.general import Exchanges
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.scoring import Score, Scored, TokenLosses, UnitLosses
from nbllm.methods.by_sample import BySample, SampleData
from nbllm.planning.budget import Plan
from nbllm.progress import OnProgress, Progress
from nbllm.settings import FinetuneSettings
from nbllm.text.batches import Batch, Segment, batches_of
from nbllm.training.checkpoints.schema import Checkpoint, Count, Number
from nbllm.training.data import Corpora, TrainingData
from nbllm.training.material import Material
from nbllm.training.method import NOTHING_TO_JUDGE, Conclusion, Evidence, Preparation
from nbllm.training.objective import Objective, Runner
from nbllm.training.pace import Pace
from nbllm.training.plan import timer_for
from nbllm.training.replay import teaches_a_style
from nbllm.training.run import Run
from nbllm.training.step import Step

log = logging.getLogger(__name__)

#: The forward graph with a training step's products, so that the untrained model equals its reference.
LIKELIHOODS = "likelihoods"
#: The odds of a reply that is certain would be infinite.
HIGHEST_MEAN = -1e-7
#: Scoring a step's replies takes about this share of the time that training on them does.
SCORING_SHARE = 0.45
#: The chosen replies' perplexity has collapsed if it rises by this factor.
COLLAPSED_RATIO = 1.5
#: Length explains a ranking if a rule of length alone comes within so much of it.
LENGTH_TOLERANCE = 0.05
_UNCLEAR = "The change is within the noise. Try more -epochs, a higher -lr, or more held-out pairs."


@dataclass(frozen=True, kw_only=True)
class Preferences:
    #: The shares of the held-out pairs that are ranked rightly, and the latter's 95% interval. A tie is half.
    accuracy_before: float
    accuracy: float
    interval: Interval
    #: The mean of what the chosen reply is ranked by, less the rejected one's.
    margin: float
    count: int


@dataclass(frozen=True)
class Likelihoods:
    """The log-likelihood of each of some replies, and its number of tokens."""

    sums: Array
    tokens: Array

    @classmethod
    def of(cls, losses: Array, tokens: ArrayLike) -> "Likelihoods":
        """`losses` has the replies' tokens end to end."""
        counts = np.asarray(tokens, np.int64)
        return cls(-np.bincount(np.repeat(np.arange(len(counts)), counts), losses, len(counts)), counts)

    @classmethod
    def of_segments(cls, losses: Array, segments: Sequence[Segment]) -> "Likelihoods":
        return cls.of(losses, [segment.scored.sum() for segment in segments])

    @classmethod
    def of_measure(cls, measure: Measure) -> "Likelihoods":
        replies = measure.units["replies"]
        return cls(-np.array(replies.sums), np.array(replies.counts))

    @property
    def losses(self) -> UnitLosses:
        return UnitLosses((-self.sums).tolist(), self.tokens.tolist())

    @property
    def means(self) -> Array:
        return np.asarray(self.sums / self.tokens)

    def __getitem__(self, chosen: Array | slice) -> "Likelihoods":
        return Likelihoods(self.sums[chosen], self.tokens[chosen])


def pairs_among(replies: Sequence[Segment], is_rejected: Array) -> Array:
    """Gives the places of a good and a bad reply in each row. Replies to one prompt are paired first."""
    by_prompt = defaultdict[bytes, tuple[list[int], list[int]]](lambda: ([], []))
    for at, reply in enumerate(replies):
        by_prompt[reply.prompt.tobytes()][int(is_rejected[at])].append(at)
    pairs = list[tuple[int, int]]()
    good_left = list[int]()
    bad_left = list[int]()
    for good, bad in by_prompt.values():
        pairs += zip(good, bad, strict=False)
        good_left += good[len(bad) :]
        bad_left += bad[len(good) :]
    pairs += zip(good_left, bad_left, strict=False)
    return np.array(pairs, np.int64).reshape(-1, 2)


def margins_of(rewards: Array, pairs: Array) -> Array:
    return np.asarray(rewards[pairs[:, 0]] - rewards[pairs[:, 1]])


def ranked_share(margins: Array) -> float:
    """A tie counts as half right, as a guess would."""
    return float((np.sign(margins).mean() + 1) / 2)


def _softplus(x: Array) -> Array:
    """−log σ(−x)."""
    return np.asarray(np.logaddexp(0, x))


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-_softplus(-x)))


def _interleaved(chosen: Array, rejected: Array) -> Array:
    return np.column_stack([chosen, rejected]).ravel()


def _ranking(rewards: Array, pairs: Array) -> dict[str, float]:
    margins = margins_of(rewards, pairs)
    return {"ranked": ranked_share(margins), "margin": float(margins.mean())} if len(pairs) else {}


@dataclass(frozen=True)
class Reply(Segment):
    row: int


class PreferenceData(SampleData):
    """A reply is known by its row in the table of its windows. A pair's chosen reply comes first."""

    def __init__(self, corpora: Corpora, bos: int | None, run: Run, noun: str = "Pairs") -> None:
        super().__init__(corpora, bos, run.context, run, noun)
        held_out = corpora.held_out or corpora.training
        self.is_rejected = np.isin(self.training.table["start"], corpora.training.rejected_starts)
        self.held_out_is_rejected = np.isin(self.held_out.table["start"], held_out.rejected_starts)
        if self.is_rejected.all() or not self.is_rejected.any():
            label = "false" if self.is_rejected.all() else "true"
            log.warning("Every row that trains is labelled %s. KTO learns best from both kinds.", label)

    @property
    def longest_prompt(self) -> int:
        return int((self.training.table["inputs"] - self.training.table["targets"]).max())

    def reply(self, row: int) -> Segment:
        return self.training.segment(self.training.table[row])

    def held_out_pairs(self, windows: int) -> Array:
        """Gives the pairs in the first so many held-out windows."""
        return pairs_among(self.held_out.segments(range(windows)), self.held_out_is_rejected)


class _State(Struct):
    """The untrained model's log-likelihoods."""

    #: By row, that of the reply and, for KTO, that of a mismatched one.
    reference: list[tuple[Count, Annotated[list[Number], Meta(min_length=1, max_length=2)]]] = []
    #: That of each held-out reply, from the pass before the first step.
    held_out_reference: list[Number] = []


class Preference(BySample):
    """A new way of learning from pairs needs only `terms`, and perhaps other defaults."""

    record_kind: ClassVar[str | None] = "pairs"
    lora_rate_share = 0.1
    full_rate_share = 0.1
    default_beta = 0.1
    default_samples = 8
    gained = "margin"
    progress_figures = "loss", "accuracy", "ranked"
    charts: ClassVar = {"Held-out pairs ranked rightly, %": "val_ranked"}
    #: Replies are ranked by how much likelier they have become. Otherwise their mean log-likelihood counts.
    has_reference: ClassVar[bool] = True
    #: The replies that one term of the loss is about.
    replies_per_term: ClassVar[int] = 2

    data: PreferenceData

    @abstractmethod
    def terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> tuple[Array, Array]:
        """Gives the loss's terms, and the derivative of their sum by each reply's log-likelihood."""

    @property
    def beta(self) -> float:
        return self.settings.beta or 0.0

    def rewards(self, now: Likelihoods, reference: ArrayLike) -> Array:
        """Gives what the replies are ranked by."""
        return np.asarray(self.beta * (now.sums - np.asarray(reference))) if self.has_reference else now.means

    @classmethod
    def check(cls, settings: FinetuneSettings) -> None:
        super().check(settings)
        if settings.beta == 0 and cls.has_reference:
            raise SettingError(
                "beta", f"must be above 0 for {settings.chosen_objective}, or nothing is learnt"
            )

    @classmethod
    def learns_a_style(cls, material: Material) -> bool:
        corpus = material.corpora.training
        chosen = corpus.sequences[~np.isin(corpus.sequences["start"], corpus.rejected_starts)]
        return teaches_a_style(corpus, chosen, material.tokenizer)

    def _arranged(self, corpora: Corpora) -> PreferenceData:
        return PreferenceData(corpora, self.tokenizer.bos, self.run)

    def prepare(self, material: Material, mixed: Exchanges | None, state: Mapping[str, Any]) -> TrainingData:
        try:
            saved = msgspec.convert(state, _State)
        except msgspec.ValidationError as error:
            raise NbllmError(f"The checkpoint is damaged: {error}.") from None
        self.reference = dict(saved.reference)
        self._held_out_reference = saved.held_out_reference
        return self._arranged(material.corpora)

    def state(self) -> dict[str, Any]:
        return {"reference": list(self.reference.items()), "held_out_reference": self._held_out_reference}

    def objective(self) -> "_Loss":
        return _Loss(self)

    def preparation(self, student: Plan[Step], assumed_gpu_memory: int | None) -> Preparation:
        timer = timer_for(self.data, student.placed, student.work.body) if self.has_reference else None
        passes = 1 + student.work.objective.other_runs(1).get(LIKELIHOODS, 0)
        return Preparation(passes * timer(LIKELIHOODS) / student.work.windows_at_once if timer else 0.0)

    def before_steps(self, runner: Runner, done: int, pace: Pace, on_progress: OnProgress) -> None:
        """Scores the replies that a checkpoint lacks, or as many as the rest of --max-time can train on."""
        if not self.has_reference:
            return
        data = self.data
        ranks = cluster.current()
        started = time.monotonic()
        missing = [
            number
            for number in range(min(data.steps, data.steps_per_epoch))
            if not all(row in self.reference for row in data.training.rows_of(data.windows_of_step(number)))
        ]
        for count, number in enumerate(missing, 1):
            for of_rank in ranks.gather(self.objective().reference_of(number, runner)):
                if not all(math.isfinite(sum(values)) for values in of_rank.values()):
                    raise NotFiniteError(
                        "The loss is not finite before any training: the model's weights are damaged."
                    )
                self.reference |= of_rank
            seconds = (time.monotonic() - started) / count
            left = seconds * (len(missing) - count)
            on_progress(Progress(phase="reference", done=count, total=len(missing), seconds_left=left))
            is_enough = done <= number and (number + 1 - done) * seconds / SCORING_SHARE >= pace.seconds_left
            if count < len(missing) and ranks.agreed(is_enough):
                pace.planned = number + 1
                return

    def _held_out_terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> Array:
        return self.terms(now, rewards, is_rejected)[0]

    def measure_of(self, scored: Scored, done: int) -> Measure:
        now = Likelihoods.of(scored.losses, scored.windows.table["targets"])
        if done == 0:
            self._held_out_reference = now.sums.tolist()
        if len(self._held_out_reference) != len(now.sums):
            raise NbllmError("The checkpoint is damaged: its scores are of other windows.")
        rewards = self.rewards(now, self._held_out_reference)
        terms = self._held_out_terms(now, rewards, self.data.held_out_is_rejected[: len(rewards)])
        losses = UnitLosses(terms.tolist(), [1] * len(terms))
        figures = {"objective": losses.loss} | _ranking(
            rewards, self.data.held_out_pairs(len(scored.windows))
        )
        return Measure({"objective": losses, "replies": now.losses}, len(scored.windows), figures)

    def describe(self, measure: Measure) -> str:
        figures = measure.figures
        ranked = f", ranked rightly {figures['ranked']:.1%}" if "ranked" in figures else ""
        return f"loss {figures['objective']:.4f}{ranked}"

    def _margins(self, base: Measure, tuned: Measure) -> Array:
        rewards = self.rewards(Likelihoods.of_measure(tuned), Likelihoods.of_measure(base).sums)
        return margins_of(rewards, self.data.held_out_pairs(tuned.windows))

    def conclude(self, evidence: Evidence) -> Conclusion:
        if evidence.measures is None:
            return Conclusion(NOTHING_TO_JUDGE)
        before, after = evidence.measures
        pairs = self.data.held_out_pairs(after.windows)
        count = len(pairs)
        if not count:
            return Conclusion("The held-out rows all have one label.")
        margins = self._margins(before, after)
        accuracy = ranked_share(margins)
        accuracy_before = ranked_share(self._margins(before, before))
        low, high = wilson_interval(accuracy * count, count)
        verdict: Verdict = (
            "better" if low > accuracy_before else "worse" if high < accuracy_before else "unclear"
        )
        change = Change.between(
            *(Likelihoods.of_measure(each)[pairs[:, 0]].losses for each in (before, after))
        )
        headline = (
            f"Pairs ranked rightly: {accuracy_before:.1%} before, {accuracy:.1%} after "
            f"(95% interval {low:.1%} to {high:.1%}), of {count:,} held out."
        )
        details = [f"Perplexity of the chosen replies: {describe_change(change)}."]
        advice = [
            *self._about_collapse(change),
            *(self._about_length(accuracy, pairs) if verdict == "better" else ()),
            *([_UNCLEAR] if verdict == "unclear" else ()),
        ]
        ranking = Preferences(
            accuracy_before=accuracy_before,
            accuracy=accuracy,
            interval=(low, high),
            margin=float(margins.mean()),
            count=count,
        )
        return Conclusion(headline, verdict, details, change, advice, {"preferences": ranking})

    def _about_collapse(self, change: Change) -> list[str]:
        if change.perplexity_ratio <= COLLAPSED_RATIO or (change.interval and change.verdict != "worse"):
            return []
        others = ", a higher --beta, or --objective orpo" if self.has_reference else ""
        return [
            "Warning: the likelihood of the chosen replies has collapsed, so the model may now write neither "
            f"kind. Read some of its replies, and try a lower -lr{others}."
        ]

    def _about_length(self, accuracy: float, pairs: Array) -> list[str]:
        longer = ranked_share(margins_of(self.data.held_out.table["targets"], pairs))
        by_length = max(longer, 1 - longer)
        if not 0.5 + LENGTH_TOLERANCE < accuracy <= by_length + LENGTH_TOLERANCE:
            return []
        kind = "longer" if longer > 0.5 else "shorter"
        return [
            f"Warning: length alone explains the ranking. To choose the {kind} reply ranks "
            f"{by_length:.1%} of the pairs rightly, so the model may have learnt only that. "
            f"Add pairs in which the {kind} reply is the worse one."
        ]

    def rounding_windows(self, tuned: LoadedModel, on_progress: OnProgress | None) -> Windows:
        """Takes both sides of the pairs, as the file must go on telling them apart."""
        data = self.data
        tokens = data.training.tokens
        return Windows.packed(
            tokens,
            data.training_sequences,
            self.tokenizer.bos,
            data.context,
            data.context,
            self.settings.seed,
        )

    def gain(self, base: Measure, tuned: Measure) -> float | None:
        gains = self._margins(base, tuned) - self._margins(base, base)
        return float(gains.mean()) if len(gains) else None

    def compared(self, output: str, base: Measure, unrounded: Measure, written: Measure) -> str:
        ours = ranked_share(self._margins(base, written))
        theirs = ranked_share(self._margins(base, unrounded))
        return f"{output} ranks {ours:.1%} of the pairs rightly, against {theirs:.1%} before rounding."


class _Loss(Objective):
    """Turns a method's terms into the weights of a step's tokens."""

    data: PreferenceData
    reads_losses = True

    def __init__(self, method: Preference) -> None:
        super().__init__(method.data, method.settings)
        self._method = method
        #: What is taken off each reward.
        self._baseline = 0.0

    def build(self, cross_entropy: TokenLosses) -> TokenLosses:
        if self._method.has_reference:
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
        """Scores this rank's rows of a step, in the very batches that the step will have."""
        own = self._likelihoods(self._own_groups(done), runner)
        return {row: [value] for row, value in zip(self._own_rows(done), own, strict=True)}

    def batches(self, done: int, runner: Runner) -> Iterator[Batch]:
        self._rows = self.data.training.rows_of(self.data.windows_of_step(done))
        self._loss = 0.0
        self._rewards = dict[int, float]()
        return batches_of(self._own_groups(done), runner.rows, runner.sharing_limit)

    def weights(self, done: int, batch: Batch, runner: Runner) -> Array:
        method = self._method
        segments = Likelihoods.of_segments(runner.losses(batch), batch.segments)
        is_reply = np.array([isinstance(segment, Reply) for segment in batch.segments])
        replies = segments[is_reply]
        rows = [segment.row for segment in batch.segments if isinstance(segment, Reply)]
        is_rejected = self.data.is_rejected[rows]
        rewards = method.rewards(replies, [method.reference[row][0] for row in rows if method.has_reference])
        losses, slopes = method.terms(replies, rewards - self._baseline, is_rejected)
        if method.has_reference and method.run.choices.learns_a_style:
            # The loss is content if both replies grow unlikely, and what takes their place is often broken.
            # So each chosen reply's mean cross-entropy is added, as in Pang and others (2024).
            slopes = slopes - ~is_rejected / replies.tokens
        count = len(self._rows) // method.replies_per_term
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


class Dpo(Preference):
    """−log σ(r_chosen − r_rejected), where r = β · log(likelihood / the reference's)."""

    def terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> tuple[Array, Array]:
        margins = rewards[0::2] - rewards[1::2]
        slopes = self.beta * _sigmoid(-margins)
        return _softplus(-margins), _interleaved(-slopes, slopes)

    @classmethod
    def suits(cls, file: DataFile, settings: FinetuneSettings) -> bool:
        """Tells whether the first record of a file that is of any known kind is a pair."""
        layout = format_of(file, settings)
        if layout == "text":
            return False
        schema, records = records_of(file, layout, settings, Tally())
        for _, record in itertools.islice(records, BATCH_RECORDS):
            with suppress(RecordError):
                return schema.is_pair(record)
        return False


class _OrpoData(PreferenceData):
    def _window_length(self) -> int:
        return super()._window_length() + self.longest_prompt  # the prompt is a segment of its own


class _OrpoLoss(_Loss):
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


class Orpo(Preference):
    """The chosen side's cross-entropy, with its prompt's, − β · log σ(o_chosen − o_rejected).

    A reply's o is its log odds, log(p / (1 − p)), where log p is the mean over its tokens.
    """

    has_reference = False
    lora_rate_share = 0.3
    full_rate_share = 1.0
    cure_for_forgetting = None

    def terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> tuple[Array, Array]:
        means = np.minimum(now.means, HIGHEST_MEAN)
        misses = -np.expm1(means)
        odds = means - np.log(misses)
        margins = odds[0::2] - odds[1::2]
        slopes = self.beta * _sigmoid(-margins)
        return self.beta * _softplus(-margins), _interleaved(-slopes, slopes) / (misses * now.tokens)

    def _held_out_terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> Array:
        return np.asarray(self.terms(now, rewards, is_rejected)[0] - now.means[0::2])

    def _arranged(self, corpora: Corpora) -> PreferenceData:
        return _OrpoData(corpora, self.tokenizer.bos, self.run)

    def objective(self) -> _Loss:
        return _OrpoLoss(self)


class _KtoData(PreferenceData):
    def _window_length(self) -> int:
        any_reply = self.longest_prompt + int(self.training.table["inputs"].max())  # it may follow any prompt
        return max(super()._window_length(), min(self.context, any_reply))

    def mismatched(self, row: int) -> Segment:
        """Joins a row's prompt to the reply of the sample before it, on the same side if both are pairs."""
        table = self.training.table
        sides = int(np.count_nonzero(table["unit"][max(0, row - 1) : row + 2] == table["unit"][row]))
        other = self.reply((row - sides) % len(table))
        prompt = self.reply(row).prompt
        return Segment.of_reply(prompt, other.tokens[len(other.prompt) :][: self.context + 1 - len(prompt)])


class _KtoLoss(_Loss):
    data: _KtoData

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
        before = [self._method.reference[row][-1] for row in self._own_rows(done)]
        ratios = np.concatenate(cluster.current().gather(np.subtract(self._mismatched(done, runner), before)))
        self._baseline = self._method.beta * max(0.0, float(ratios.mean()))
        return super().batches(done, runner)

    def other_runs(self, batches: int) -> Mapping[str, float]:
        return {LIKELIHOODS: batches}


class Kto(Preference):
    """1 − σ(r − β·z) for a good reply and 1 − σ(β·z − r) for a bad one, with r as in DPO.

    The baseline z estimates how far the model has moved, from replies that are given the wrong prompts.
    On the held-out data it is 0, or that loss would depend on the last step's replies.
    """

    record_kind = "labels"
    replies_per_term = 1

    def __init__(self, material: Material, run: Run, saved: Checkpoint | None) -> None:
        super().__init__(material, run, saved)
        self.examples = [replace(each, expected=None) for each in self.examples]  # a reply may be a bad one

    def terms(self, now: Likelihoods, rewards: Array, is_rejected: Array) -> tuple[Array, Array]:
        signs = np.where(is_rejected, -1, 1)
        values = _sigmoid(signs * rewards)
        return 1 - values, -signs * self.beta * values * (1 - values)

    def _arranged(self, corpora: Corpora) -> PreferenceData:
        return _KtoData(corpora, self.tokenizer.bos, self.run, "Samples")

    def objective(self) -> _Loss:
        return _KtoLoss(self)
