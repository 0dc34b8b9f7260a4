"""Did it help? Each model meets the held-out data once, and the verdict and the advice read that measure."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from nbllm.datasets.pack.windows import Windows
from nbllm.evaluation.forgetting import (
    Forgetting,
    GeneralReplies,
    check_forgetting,
    cure_for_forgetting,
    describe_example,
    describe_forgetting,
    general_replies,
)
from nbllm.evaluation.intervals import Change, describe_change
from nbllm.evaluation.measures import Measure
from nbllm.evaluation.right_answers import CheckedReplies, check_replies
from nbllm.formats.adapter import Adapter
from nbllm.formats.model_file import ModelFile
from nbllm.inference.loaded import LoadedModel
from nbllm.models.loading import open_adapters, read_back
from nbllm.progress import OnProgress, Phase
from nbllm.training.history import History, is_clear_rise
from nbllm.training.method import Conclusion, Evidence, Method
from nbllm.training.outputs import Outputs
from nbllm.training.pace import general_check_seconds
from nbllm.training.setup import Training
from nbllm.training.suspects import Suspect

log = logging.getLogger(__name__)

_WATCHED = {
    "better": "better",
    "worse": "worse",
    "unclear": "no clear change",
}
#: For a run whose method has no advice of its own.
_ADVICE = {
    "worse": "The run did harm, so keep the model as it was. Try a lower -lr.",
    "unclear": "To tell a change from noise, hold out more data, with -val-split or --val-file.",
}


class Models:
    """The models before and after a run, as their files have them. A file is open only while in use."""

    def __init__(
        self,
        training: Training,
        outputs: Outputs,
        history: History,
        on_progress: OnProgress | None,
    ) -> None:
        self._training = training
        self._outputs = outputs
        self._history = history
        self._on_progress = on_progress
        self._tuned = outputs.unrounded or outputs.staged(outputs.result)
        #: By the model's name and the text.
        self._measures: dict[tuple[str, Phase], Measure] = {}
        if not training.rounds_at_start:
            self._adopt(training.base.name, 0)
        if outputs.unrounded or not training.rounds_at_end:
            self._adopt(str(self._tuned), history.written_step)

    def _adopt(self, name: str, step: int) -> None:
        """Takes over the measures that the run made of this model."""
        for phase, track in self._history.tracks.items():
            measure = track.measures.get(step)
            is_exact = self._training.method.measures_exactly or phase == "watched"
            if measure and measure.is_whole and measure.windows == track.windows and is_exact:
                self._measures[name, phase] = measure

    def _loaded(self, name: str, file: ModelFile, adapters: Sequence[Adapter] = ()) -> LoadedModel:
        base = self._training.base
        model = LoadedModel(
            name,
            file,
            self._training.settings,
            adapters,
            is_side_work=True,
            tokenizer=self._training.tokenizer,
            cpu_default=base.cpu_default,
        )
        model.packed = base.packed if file is base.file else None
        return model

    @property
    def before(self) -> LoadedModel:
        base = self._training.base
        model = self._loaded(base.name, base.file, base.tuning.adapters)
        model.file_digest = base.file_digest
        return model

    @property
    def tuned(self) -> LoadedModel:
        """The model as it was trained, before any merging or quantizing."""
        base = self._training.model
        if self._training.weights.tuning.adapters:
            return self._loaded(str(self._tuned), base, open_adapters(base, self._tuned))
        return self._loaded(str(self._tuned), read_back(self._tuned, base))

    @property
    def after(self) -> LoadedModel:
        """The model that the user will run."""
        outputs = self._outputs
        if not outputs.is_quantized_next:
            return self.tuned
        path = outputs.staged(outputs.merged or outputs.result)
        return self._loaded(str(path), read_back(path, self._training.model))

    def windows(self, phase: Phase) -> Windows:
        """Gives those that --max-time left room for."""
        return self._training.data.scored[phase].first(self._history.tracks[phase].windows)

    def measure(self, model: LoadedModel, phase: Phase = "held-out") -> Measure:
        if (model.name, phase) not in self._measures:
            log.info("Scoring the %s data with %s as it is on disk.", phase, model.name)
            windows = self.windows(phase)
            with self._history.stopwatch.during("check"):
                if phase == "held-out":
                    measure = self._training.method.measure(
                        model, windows, self._history.steps, self._on_progress
                    )
                else:
                    scorer = model.scorer(windows, self._training.data.context)
                    measure = Measure.of_text(scorer.run(self._on_progress, phase=phase))
            self._measures[model.name, phase] = measure
        return self._measures[model.name, phase]

    def forget(self, model: LoadedModel) -> None:
        self._measures.pop((model.name, "held-out"), None)

    def measures(self, phase: Phase) -> tuple[Measure, Measure] | None:
        """Gives the measures before and after the run, or None if there is no such data."""
        if not self._history.tracks[phase].losses or phase not in self._training.data.scored:
            return None
        return self.measure(self.before, phase), self.measure(self.after, phase)


@dataclass(frozen=True)
class Judgement:
    conclusion: Conclusion
    replies: CheckedReplies | None = None
    watched: Change | None = None
    forgetting: Forgetting | None = None
    overfitted: bool = False
    suspects: Sequence[Suspect] = ()
    #: All of that in sentences. The most useful advice comes first.
    about_forgetting: Sequence[str] = ()
    advice: Sequence[str] = ()
    details: Sequence[str] = ()

    @property
    def has_forgotten(self) -> bool:
        no_longer_chats = self.forgetting is not None and self.forgetting.has_forgotten
        return no_longer_chats or (self.watched is not None and self.watched.verdict == "worse")


def _training_loss_fell(history: History, steps_per_epoch: int, since: int) -> bool:
    """Whole epochs are compared where there are two, as only they hold the same windows."""
    losses = list(history.by_step("loss").values())[max(0, since - steps_per_epoch) :]
    count = min(steps_per_epoch, len(losses) // 2)
    return count > 0 and statistics.fmean(losses[-count:]) < statistics.fmean(losses[:count])


def _after_the_best(method: Method, history: History) -> tuple[bool, list[str], list[str]]:
    """Whether the run overfitted, and the details and the advice about the steps after its best one."""
    best = history.held_out.best_step
    rise = history.rise_since_best
    if best is None or rise is None:
        return False, [], []
    is_real = is_clear_rise(rise)
    overfitted = (
        is_real and method.can_overfit and _training_loss_fell(history, method.data.steps_per_epoch, best)
    )
    lines = []
    advice = []
    if overfitted:
        lines.append("The run overfitted: its training loss kept falling while its held-out loss rose.")
    figures = method.describe_rise(rise)
    if method.settings.keep_best and best == 0:
        lines.append(f"No step {method.improvement}, so the weights are written as they were.")
    elif method.settings.keep_best:
        lines.append(f"The weights are those of step {best:,}, the best: {figures}.")
    elif history.written_step == best:
        lines.append(
            f"The weights are those of step {best:,}, the best: {figures}. --no-keep-best writes the last."
        )
    elif is_real and best == 0:
        advice.append("No step that was scored beat the model as it was. Try a lower -lr, or --eval-every.")
    elif is_real and method.settings.keep_best is None:
        lines.append(
            f"Step {best:,} had {figures}. The last step is kept, as it gets no fewer answers right."
        )
    elif is_real:
        advice.append(
            f"An earlier step was better. Step {best:,} had {figures}. "
            f"--keep-best writes the best one, and --steps {best} ends the run there."
        )
    elif best and rise.loss > rise.loss_before:
        lines.append(f"Step {best:,} was a little better, within the noise: {figures}.")
    if overfitted:
        advice.append("The model began to learn its data by heart, so add data, and no more epochs.")
    return overfitted, lines, advice


def ask_the_base(
    training: Training, models: Models, history: History, on_progress: OnProgress | None
) -> GeneralReplies | None:
    """Does the first half of the check for forgetting."""
    if not training.checks_forgetting:
        return None
    settings = training.settings
    served = training.chat.applied_to(training.model)
    today = training.method.run.conventions.today
    tokens = general_check_seconds(settings, history.seconds) * history.tokens_per_s
    return general_replies(models.before, served, settings, today, training.data.context, tokens, on_progress)


def judge(
    training: Training,
    models: Models,
    history: History,
    general: GeneralReplies | None,
    on_progress: OnProgress | None,
) -> Judgement:
    method = training.method
    settings = training.settings
    measures = models.measures("held-out")
    after = models.after
    after.stays_packed = True
    forgetting = check_forgetting(general, after, on_progress) if general else None
    replies = None
    questions = method.replies.among(models.windows("held-out")) if measures else []
    if measures and questions:
        replies = check_replies(questions, (models.before, after), measures, settings, on_progress)
    answers = replies.answers if replies else None
    evidence = Evidence(measures, answers, questions, history, settings.peak_rate, models.before, on_progress)
    conclusion = method.conclude(evidence)
    overfitted, about_the_best, best_advice = _after_the_best(method, history)
    details = [*conclusion.details, *about_the_best]
    about_forgetting = []
    cures = []
    if forgetting:
        about_forgetting.append(describe_forgetting(forgetting))
        details += describe_example(forgetting)
        if forgetting.has_forgotten:
            cures.append(cure_for_forgetting(settings.replay or 0, method.cure_for_forgetting))
    watched = None
    if pair := models.measures("watched"):
        watched = pair[0].change_to(pair[1])
        finding = _WATCHED[watched.verdict] if watched.interval else "too little of it to tell"
        about_forgetting.append(f"Watched perplexity: {describe_change(watched)}: {finding}.")
        if watched.verdict == "worse":
            cures.append("To keep the watched data, lower -lr, or train on some of it with --mix FILE:0.2.")
    suspects = method.suspects(after, on_progress)
    if settings.suspects is not None:
        details.append(f"The training rows that the model doubted most are in {settings.suspects}.")
    advice = [*conclusion.advice, *best_advice]
    if not advice and conclusion.verdict in _ADVICE:
        advice.append(_ADVICE[conclusion.verdict])
    advice = [*advice, *cures] if conclusion.verdict == "worse" else [*cures, *advice]
    return Judgement(
        conclusion, replies, watched, forgetting, overfitted, suspects, about_forgetting, advice, details
    )
