"""Did it help? The held-out and watched texts before the run and after it, paired by window or sample."""

from dataclasses import dataclass

from nbllm.evaluation.intervals import Change, DivergenceChange, Verdict
from nbllm.progress import OnProgress
from nbllm.settings import FinetuneSettings
from nbllm.summary.advice import after_the_best, still_improving
from nbllm.summary.before_and_after import BeforeAndAfter
from nbllm.summary.forgetting import Forgetting, describe_forgetting
from nbllm.summary.right_answers import RightAnswers, describe_answers
from nbllm.summary.wording import describe_change, describe_divergence, too_few_units
from nbllm.training.history import History
from nbllm.training.inputs import Inputs

_VERDICTS = {
    "better": "Verdict: better. The model predicts {} better than it did.",
    "worse": "Verdict: worse. The model predicts {} worse than it did.",
    "unclear": "Verdict: unclear. The change is within the noise of the held-out data.",
}
_WATCHED = {
    "better": "better",
    "worse": "worse, so the model has forgotten some of it",
    "unclear": "no clear change",
}


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict = "unclear"
    held_out: Change | None = None
    teacher: DivergenceChange | None = None
    watched: Change | None = None
    answers: RightAnswers | None = None
    general: Change | None = None
    overfitted: bool = False
    undertrained: bool = False
    forgot: bool = False
    findings: tuple[str, ...] = ()


def _subject(settings: FinetuneSettings) -> str:
    if settings.teacher is None or settings.distill_weight == 0:
        return "the held-out data"
    if settings.distill_weight == 1:
        return "its teacher's choices on the held-out data"
    return "its teacher and the held-out data, weighted as in training,"


def _verdict(change: Change | None, settings: FinetuneSettings) -> str:
    if change is None:
        return "Verdict: unclear. Nothing was held out; -val-split or --val-file does that."
    if change.interval is None:
        return (
            f"Verdict: unclear. There is too little held-out data to tell: {too_few_units(change)}. "
            "Raise -val-split, give --val-file, or lower -c."
        )
    return _VERDICTS[change.verdict].format(_subject(settings))


def judge(
    inputs: Inputs,
    models: BeforeAndAfter,
    history: History,
    answers: RightAnswers | None,
    forgetting: Forgetting | None,
    rate: float | None,
    on_progress: OnProgress | None,
) -> Judgement:
    """Where right answers apply, they come first."""
    passes = (models.passes(phase, on_progress) for phase in history.tracks)
    held_out, watched = (Change.between(each[0].units, each[1].units) if each else None for each in passes)
    lines = [f"Held-out perplexity: {describe_change(held_out)}."] if held_out else []
    judged, teacher = held_out, None
    if inputs.data.teacher and (pair := models.passes("held-out", on_progress)):
        divergences, objectives = zip(pair[0].figures, pair[1].figures, strict=True)
        teacher, judged = DivergenceChange.between(*divergences), Change.between(*objectives)
        lines.insert(0, f"Held-out KL divergence from the teacher: {describe_divergence(teacher)}.")
    lines.append(_verdict(judged, inputs.settings))
    if answers:
        lines.insert(0 if answers.applies else len(lines), describe_answers(answers))
    overfitted, about_the_best = after_the_best(inputs, history)
    undertrained, about_the_end = still_improving(inputs, history, judged, rate)
    lines += about_the_best + about_the_end
    if watched:
        finding = _WATCHED[watched.verdict] if watched.interval else "too little of it to tell"
        lines.append(f"Watched perplexity: {describe_change(watched)}: {finding}.")
    if forgetting:
        lines += describe_forgetting(forgetting, inputs.settings.replay)
    return Judgement(
        verdict=judged.verdict if judged else "unclear",
        held_out=held_out,
        teacher=teacher,
        watched=watched,
        answers=answers,
        general=forgetting.change if forgetting else None,
        overfitted=overfitted,
        undertrained=undertrained,
        forgot=bool(forgetting and forgetting.has_forgotten),
        findings=tuple(lines),
    )
