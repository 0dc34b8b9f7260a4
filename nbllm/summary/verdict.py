"""Did it help? The held-out and watched texts before the run and after it, paired by window or sample."""

from dataclasses import dataclass

from nbllm.evaluation.intervals import Change, DivergenceChange, Verdict
from nbllm.progress import OnProgress
from nbllm.settings import FinetuneSettings
from nbllm.summary.advice import after_the_best, still_improving
from nbllm.summary.before_and_after import BeforeAndAfter
from nbllm.summary.feedback import (
    NOTHING_TO_JUDGE,
    UNCLEAR,
    HeldOutFeedback,
    MainVerdict,
    Preferences,
    Reward,
)
from nbllm.summary.forgetting import Forgetting, describe_forgetting
from nbllm.summary.rankings import HeldOutPairs
from nbllm.summary.rewards import HeldOutRewards
from nbllm.summary.right_answers import RightAnswers, describe_answers
from nbllm.summary.wording import describe_change, describe_divergence, too_few_units
from nbllm.training.history import History
from nbllm.training.inputs import Inputs

_VERDICTS = {
    "better": "Verdict: better. The model predicts {} better than it did.",
    "worse": "Verdict: worse. The model predicts {} worse than it did.",
    "unclear": UNCLEAR,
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
    preferences: Preferences | None = None
    reward: Reward | None = None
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
        return NOTHING_TO_JUDGE
    if change.interval is None:
        return (
            f"Verdict: unclear. There is too little held-out data to tell: {too_few_units(change)}. "
            "Raise -val-split, give --val-file, or lower -c."
        )
    return _VERDICTS[change.verdict].format(_subject(settings))


def _verdict_by_answers(answers: RightAnswers) -> str:
    if answers.verdict != "unclear":
        more = "more" if answers.verdict == "better" else "fewer"
        return f"Verdict: {answers.verdict}. The model gets {more} of the held-out answers right than it did."
    if not (answers.exact or answers.exact_before):
        return "Verdict: unclear. The model still gets none of the held-out answers right."
    return "Verdict: unclear. The change in right answers is within the noise of the held-out data."


def held_out_feedback(
    inputs: Inputs, models: BeforeAndAfter, history: History, on_progress: OnProgress | None
) -> HeldOutFeedback | None:
    if not inputs.settings.learns_from_feedback:
        return None
    kind = HeldOutRewards if inputs.settings.reward else HeldOutPairs
    return kind(inputs, models, history, on_progress)


def judge(
    inputs: Inputs,
    models: BeforeAndAfter,
    history: History,
    feedback: HeldOutFeedback | None,
    answers: RightAnswers | None,
    forgetting: Forgetting | None,
    rate: float | None,
    on_progress: OnProgress | None,
) -> Judgement:
    """Where right answers apply, they come first and decide."""
    passes = (models.passes(phase, on_progress) for phase in history.tracks)
    held_out, watched = (Change.between(each[0].units, each[1].units) if each else None for each in passes)
    lines = [f"Held-out perplexity: {describe_change(held_out)}."] if held_out else []
    judged = held_out
    teacher = None
    if inputs.data.teacher and (pair := models.passes("held-out", on_progress)):
        divergences, objectives = zip(pair[0].figures, pair[1].figures, strict=True)
        teacher = DivergenceChange.between(*divergences)
        judged = Change.between(*objectives)
        lines.insert(0, f"Held-out KL divergence from the teacher: {describe_divergence(teacher)}.")
    if feedback:
        main = feedback.verdict()
    elif answers and answers.applies and inputs.data.teacher is None:
        main = MainVerdict([_verdict_by_answers(answers)], answers.verdict, held_out=held_out)
    else:
        verdict = judged.verdict if judged else "unclear"
        main = MainVerdict([_verdict(judged, inputs.settings)], verdict, held_out=held_out)
    lines += main.findings
    if answers:
        lines.insert(0 if answers.applies else len(lines), describe_answers(answers))
    overfitted, about_the_best = after_the_best(inputs, history)
    undertrained, about_the_end = still_improving(inputs, history, judged, rate)
    lines += about_the_best + about_the_end
    if watched:
        finding = _WATCHED[watched.verdict] if watched.interval else "too little of it to tell"
        lines.append(f"Watched perplexity: {describe_change(watched)}: {finding}.")
    if forgetting:
        lines += describe_forgetting(forgetting, inputs.settings)
    return Judgement(
        verdict=main.verdict,
        held_out=main.held_out,
        preferences=main.preferences,
        reward=main.reward,
        teacher=teacher,
        watched=watched,
        answers=answers,
        general=forgetting.change if forgetting else None,
        overfitted=overfitted,
        undertrained=undertrained,
        forgot=bool(forgetting and forgetting.has_forgotten),
        findings=tuple(lines),
    )
