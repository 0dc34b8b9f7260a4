"""Did it help? The held-out and watched texts before the run and after it, paired by window or sample."""

from dataclasses import dataclass

from nbllm.evaluation.intervals import Change
from nbllm.progress import OnProgress
from nbllm.summary.advice import after_the_best, still_improving
from nbllm.summary.before_and_after import BeforeAndAfter
from nbllm.summary.forgetting import Forgetting, describe_forgetting
from nbllm.summary.right_answers import RightAnswers, describe_answers
from nbllm.summary.wording import describe_change, too_few_units
from nbllm.training.history import History
from nbllm.training.inputs import Inputs

_VERDICTS = {
    "better": "Verdict: better. The model predicts the held-out data better than it did.",
    "worse": "Verdict: worse. The model predicts the held-out data worse than it did.",
    "unclear": "Verdict: unclear. The change is within the noise of the held-out data.",
}
_WATCHED = {
    "better": "better",
    "worse": "worse, so the model has forgotten some of it",
    "unclear": "no clear change",
}


@dataclass(frozen=True)
class Judgement:
    held_out: Change | None = None
    watched: Change | None = None
    answers: RightAnswers | None = None
    general: Change | None = None
    overfitted: bool = False
    undertrained: bool = False
    forgot: bool = False
    findings: tuple[str, ...] = ()


def _verdict(change: Change | None) -> list[str]:
    if change is None:
        return ["Verdict: unclear. Nothing was held out; -val-split or --val-file does that."]
    verdict = _VERDICTS[change.verdict]
    if change.interval is None:
        verdict = (
            f"Verdict: unclear. There is too little held-out data to tell: {too_few_units(change)}. "
            "Raise -val-split, give --val-file, or lower -c."
        )
    return [f"Held-out perplexity: {describe_change(change)}.", verdict]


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
    lines = _verdict(held_out)
    if answers:
        lines.insert(0 if answers.applies else len(lines), describe_answers(answers))
    overfitted, about_the_best = after_the_best(inputs, history)
    undertrained, about_the_end = still_improving(inputs, history, held_out, rate)
    lines += about_the_best + about_the_end
    if watched:
        finding = _WATCHED[watched.verdict] if watched.interval else "too little of it to tell"
        lines.append(f"Watched perplexity: {describe_change(watched)}: {finding}.")
    if forgetting:
        lines += describe_forgetting(forgetting, inputs.settings.replay)
    return Judgement(
        held_out=held_out,
        watched=watched,
        answers=answers,
        general=forgetting.change if forgetting else None,
        overfitted=overfitted,
        undertrained=undertrained,
        forgot=bool(forgetting and forgetting.has_forgotten),
        findings=tuple(lines),
    )
