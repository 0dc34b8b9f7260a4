"""Supervised fine-tuning: the model learns to write the data's tokens."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from nbllm import cluster
from nbllm.dtypes import Array
from nbllm.errors import SettingError
from nbllm.evaluation.checks import check_for, scoring_for
from nbllm.evaluation.intervals import (
    Change,
    describe_change,
    percent_change,
    spell_perplexity,
    too_few_units,
)
from nbllm.evaluation.measures import Measure, by_last_start, describe_text_measure
from nbllm.evaluation.right_answers import describe_answers
from nbllm.inference.general import Exchanges
from nbllm.inference.loaded import LoadedModel
from nbllm.progress import OnProgress
from nbllm.quantizing.kept import Kept, kept_of_loss
from nbllm.settings import FinetuneSettings
from nbllm.text.batches import Batch
from nbllm.training.checkpoints.schema import Checkpoint
from nbllm.training.data import TrainingData
from nbllm.training.history import History
from nbllm.training.material import Material
from nbllm.training.method import NOTHING_TO_JUDGE, Conclusion, Evidence, Method
from nbllm.training.objective import Objective, Runner
from nbllm.training.resolving import usual_rate
from nbllm.training.run import Run
from nbllm.training.suspects import MOST_ROWS_FOR_A_REPORT, Doubts, Suspect, Visit

#: A fall in the run's second half counts from this share of the whole fall, or of the loss that is left.
LATE_FALL = 0.1
#: A model whose training loss is below this share of its held-out loss has begun to learn its data by heart.
MEMORIZING = 0.85


class CrossEntropy(Objective):
    """The mean loss over a step's targets."""

    def batches(self, done: int, runner: Runner) -> Iterator[Batch]:
        own = self.data.own_windows(done)
        for batch, _ in self.data.training.batches(own, runner.rows, runner.sharing_limit):
            yield batch

    def weights(self, done: int, batch: Batch, runner: Runner) -> Array:
        """One divisor for the whole step, so that its division into micro-batches and ranks cannot matter."""
        targets = self.data.training.targets[self.data.windows_of_step(done)].sum()
        return np.full(batch.count, 1 / targets)


class Doubting(CrossEntropy):
    """It also notes how well each row was predicted, for --suspects."""

    def __init__(self, data: TrainingData, settings: FinetuneSettings, doubts: Doubts) -> None:
        super().__init__(data, settings)
        self._doubts = doubts
        self._rows: Iterator[int] = iter(())
        self._visits: list[Visit] = []

    def batches(self, done: int, runner: Runner) -> Iterator[Batch]:
        self._rows = iter(self.data.training.rows_of(self.data.own_windows(done)))
        self._visits = []
        return super().batches(done, runner)

    def observe(self, done: int, batch: Batch, runner: Runner) -> None:
        if done >= self.data.steps_per_epoch and batch.segments:
            rows = list(itertools.islice(self._rows, len(batch.segments)))
            top = runner.program.read(runner.cross_entropy.top)
            self._visits += self._doubts.visits(rows, batch.targets, runner.losses(batch), top)

    def figures(self) -> Mapping[str, float]:
        for visit in itertools.chain(*cluster.current().gather(self._visits)):
            self._doubts.add(Visit(*visit))
        return {}


class Supervised(Method):
    judged_figure: ClassVar[str] = "loss"
    main_chart: ClassVar[tuple[str, str]] = "loss", "val_loss"
    #: What --check is by default, if the data does not decide that.
    default_check: ClassVar[str | None] = None
    is_judged_by_answers: ClassVar[bool] = True

    @classmethod
    def check(cls, settings: FinetuneSettings) -> None:
        for name in filter(settings.is_given, ("beta", "batch_samples")):
            raise SettingError(name, "needs pairs of replies to train on, labelled replies or --reward")

    def __init__(self, material: Material, run: Run, saved: Checkpoint | None) -> None:
        super().__init__(material, run, saved)
        self._check = check_for(self.settings.check, self.replies.questions)
        if self._check not in ("exact", self.default_check):
            if not self.replies.questions:
                raise SettingError("check", "needs held-out data with replies")
            scoring_for(self._check, self.replies.questions)  # a bad one should fail before the training
        self._doubts = self._doubts_if_wanted(material, saved.method.get("doubts", []) if saved else [])

    def _doubts_if_wanted(self, material: Material, saved: object) -> Doubts | None:
        settings = self.settings
        corpus = material.corpora.training
        sequences = self.data.training_sequences
        problem = None
        if not corpus.tally.has_replies or settings.train_on_prompts:
            problem = "needs data with replies, and cannot be used with --train-on-prompts"
        elif settings.teacher:
            problem = "cannot be used with a teacher"
        elif self.data.steps < 2 * self.data.steps_per_epoch:
            problem = "needs at least two epochs, as the first tells little about a row"
        if problem and settings.suspects is not None:
            raise SettingError("suspects", problem)
        is_reported = settings.report is not None and len(sequences) <= MOST_ROWS_FOR_A_REPORT
        if problem or (settings.suspects is None and not is_reported):
            return None
        questions = by_last_start(material.questions(corpus, sequences), sequences)
        return Doubts(self.data.training, questions, saved)

    def state(self) -> dict[str, Any]:
        return {"doubts": self._doubts.state()} if self._doubts else {}

    def suspects(self, tuned: LoadedModel, on_progress: OnProgress | None) -> list[Suspect]:
        return self._doubts.suspects(tuned, self.settings, on_progress) if self._doubts else []

    def prepare(self, material: Material, mixed: Exchanges | None, state: Mapping[str, Any]) -> TrainingData:
        return TrainingData(material.corpora, self.tokenizer.bos, self.run.context, self.run, mixed)

    def objective(self) -> Objective:
        if self._doubts:
            return Doubting(self.data, self.settings, self._doubts)
        return CrossEntropy(self.data, self.settings)

    def describe(self, measure: Measure) -> str:
        return describe_text_measure(measure)

    def describe_rise(self, rise: Change) -> str:
        figures = (
            f"{spell_perplexity(rise.perplexity_before)}, and {spell_perplexity(rise.perplexity)} at the end"
        )
        return f"{figures} ({percent_change(rise.perplexity_ratio)})"

    def kept(self, output: str, base: Measure, unrounded: Measure, written: Measure) -> Kept:
        if self._check != "exact":  # the run scores the file by the user's check
            written = replace(written, rights=[])
        return kept_of_loss(output, base, unrounded, written)

    def conclude(self, evidence: Evidence) -> Conclusion:
        """Where right answers apply, they decide."""
        if evidence.measures is None:
            return Conclusion(NOTHING_TO_JUDGE)
        before, after = evidence.measures
        answers = evidence.answers
        held_out = before.change_to(after)
        judged = before.change_to(after, self.judged_figure)
        undertrained, advice = self._still_improving(evidence.history, judged, evidence.rate)
        perplexity = f"Held-out perplexity: {describe_change(held_out)}."
        fields = {"undertrained": undertrained}
        if answers and answers.applies and self.is_judged_by_answers:
            if not (answers.exact or answers.exact_before):
                advice.append("No answer is right yet. Try more -epochs, more data, or a milder --check.")
            return Conclusion(
                describe_answers(answers), answers.verdict, [perplexity], held_out, advice, fields
            )
        if judged.interval is None:
            advice.append(
                f"There is too little held-out data to tell: {too_few_units(judged)}. "
                "Raise -val-split, give --val-file, or lower -c."
            )
        details = [describe_answers(answers)] if answers else []
        return Conclusion(perplexity, judged.verdict, details, held_out, advice, fields)

    def _still_improving(
        self, history: History, change: Change, rate: float | None
    ) -> tuple[bool, list[str]]:
        """Whether the run is undertrained, and what would take it further."""
        if rate is None or history.held_out.best_step != history.steps:
            return False, []
        whole_fall = change.loss_before - change.loss
        if (
            change.verdict == "worse"
            or whole_fall <= 0
            or _late_fall(history) < LATE_FALL * min(whole_fall, change.loss)
        ):
            return False, []
        usual = usual_rate(self.settings, self.weights)
        epochs = history.steps / self.data.steps_per_epoch
        finding = "its held-out loss was still falling at the end"
        if rate <= usual / 3:
            return True, [f"The model is undertrained: {finding}. Try -lr {usual:.2g}."]
        last_losses = list(history.by_step("loss").values())[-max(1, history.steps // 5) :]
        if statistics.fmean(last_losses) < MEMORIZING * change.loss:
            return False, []
        if rate >= 2.5 * usual:
            cause = f"its rate is high and {finding}"
            return False, [f"The run may have been unstable, as {cause}. Try -lr {usual:.2g}."]
        longer = f"-epochs {max(2, math.ceil(2 * epochs))}" if epochs >= 1 else "a longer run"
        if epochs <= 1:
            return True, [f"The model is undertrained: {finding}. Try {longer}."]
        return False, [f"More training may help, as {finding}. Try {longer}."]


def _late_fall(history: History) -> float:
    """Gives the held-out loss's fall since the middle. Without a score there, the training loss stands in."""
    scores = history.held_out.losses
    steps = history.steps
    if middles := [step for step in scores if 0.3 * steps <= step <= 0.7 * steps]:
        return scores[min(middles, key=lambda step: abs(2 * step - steps))] - scores[steps]
    losses = list(history.by_step("loss").values())
    count = steps // 4
    if count < 3:
        return 0.0
    middle = losses[(steps - count) // 2 :][:count]
    last = losses[-count:]
    noise = math.sqrt((statistics.variance(middle) + statistics.variance(last)) / count)
    fall = statistics.fmean(middle) - statistics.fmean(last)
    return fall if fall > 2 * noise else 0.0
