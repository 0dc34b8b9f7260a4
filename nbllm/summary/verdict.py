"""Did it help? The held-out and watched texts before the run and after it, paired by window or sample."""

import logging
import statistics
from dataclasses import dataclass

from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.intervals import Change, UnitLosses
from nbllm.evaluation.scoring import Scorer
from nbllm.progress import OnProgress, Phase
from nbllm.summary.before_and_after import BeforeAndAfter
from nbllm.summary.wording import describe_change, percent_change, too_few_units
from nbllm.training.history import History
from nbllm.training.inputs import Inputs

log = logging.getLogger(__name__)

#: A rise of the loss that is taken seriously though the data is too little for an interval.
LARGE_RISE = 1.1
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
    overfitted: bool = False
    findings: tuple[str, ...] = ()


def _change(
    inputs: Inputs, models: BeforeAndAfter, history: History, phase: Phase, on_progress: OnProgress | None
) -> Change | None:
    """From the model as it was given to the file as it was written."""
    track = history.tracks[phase]
    if not track.losses or phase not in inputs.data.scored:
        return None
    written_step = (history.held_out.best_step or 0) if inputs.settings.keep_best else history.steps

    def scored(candidate: Candidate) -> UnitLosses:
        log.info("Scoring the %s data with %s as it is on disk.", phase, candidate.name)
        windows = inputs.data.scored[phase].first(track.windows)
        scorer = Scorer(candidate, windows, inputs.data.context, models.settings)
        return scorer.run(on_progress, phase=phase).by_unit

    before = None if inputs.rounds_at_start else track.units.get(0)
    after = None if inputs.rounds_at_end else track.units.get(written_step)
    return Change.between(before or scored(models.before), after or scored(models.after))


def _training_loss_fell(inputs: Inputs, history: History, since: int) -> bool:
    """Whole epochs are compared where there are two, as only they hold the same windows."""
    losses = list(history.by_step("loss").values())[max(0, since - inputs.data.steps_per_epoch) :]
    count = min(inputs.data.steps_per_epoch, len(losses) // 2)
    return count > 0 and statistics.fmean(losses[-count:]) < statistics.fmean(losses[:count])


def _after_the_best(inputs: Inputs, history: History) -> tuple[bool, list[str]]:
    """Whether the run overfitted, and what there is to say about the steps after its best one."""
    units, best = history.held_out.units, history.held_out.best_step
    if best is None or best == history.steps or not units.keys() >= {best, history.steps}:
        return False, []
    rise = Change.between(units[best], units[history.steps])
    is_real = rise.verdict == "worse" or (not rise.interval and rise.perplexity_ratio > LARGE_RISE)
    overfitted = is_real and _training_loss_fell(inputs, history, best)
    lines = []
    if overfitted:
        lines.append("The run overfitted: its training loss kept falling while its held-out loss rose.")
    figures = f"{rise.perplexity_before:.5g}, and {rise.perplexity:.5g} at the end"
    figures += f" ({percent_change(rise.perplexity_ratio)})"
    if inputs.settings.keep_best and best == 0:
        lines.append("No step lowered the held-out loss, so the weights are written as they were.")
    elif inputs.settings.keep_best:
        lines.append(f"The weights are those of step {best:,}, the best: {figures}.")
    elif is_real and best == 0:
        lines.append("No step that was scored beat the model as it was. Try a lower -lr, or --eval-every.")
    elif is_real:
        lines.append(
            f"An earlier step was better. Step {best:,} had {figures}. --keep-best writes the best one."
        )
    elif best:
        lines.append(f"Step {best:,} was a little better, within the noise: {figures}.")
    return overfitted, lines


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
    inputs: Inputs, models: BeforeAndAfter, history: History, on_progress: OnProgress | None
) -> Judgement:
    held_out, watched = (_change(inputs, models, history, phase, on_progress) for phase in history.tracks)
    overfitted, lines = _after_the_best(inputs, history)
    if watched:
        finding = _WATCHED[watched.verdict] if watched.interval else "too little of it to tell"
        lines.append(f"Watched perplexity: {describe_change(watched)}: {finding}.")
    return Judgement(held_out, watched, overfitted, (*_verdict(held_out), *lines))
