"""What a run's curves say about it, and the flags to try next."""

import math
import statistics

from nbllm.evaluation.intervals import Change
from nbllm.summary.wording import percent_change
from nbllm.training.history import History, is_clear_rise
from nbllm.training.inputs import Inputs
from nbllm.training.rate_search import usual_rate

#: A fall in the run's second half counts from this share of the whole fall, or of the loss that is left.
LATE_FALL = 0.1
#: A model whose training loss is below this share of its held-out loss has begun to learn its data by heart.
MEMORIZING = 0.85


def _training_loss_fell(inputs: Inputs, history: History, since: int) -> bool:
    """Whole epochs are compared where there are two, as only they hold the same windows."""
    losses = list(history.by_step("loss").values())[max(0, since - inputs.data.steps_per_epoch) :]
    count = min(inputs.data.steps_per_epoch, len(losses) // 2)
    return count > 0 and statistics.fmean(losses[-count:]) < statistics.fmean(losses[:count])


def after_the_best(inputs: Inputs, history: History) -> tuple[bool, list[str]]:
    """Whether the run overfitted, and what there is to say about the steps after its best one."""
    best = history.judged.best_step
    rise = history.rise_since_best
    if best is None or rise is None:
        return False, []
    is_real = is_clear_rise(rise)
    overfitted = is_real and not inputs.settings.reward and _training_loss_fell(inputs, history, best)
    lines = []
    if overfitted:
        lines.append("The run overfitted: its training loss kept falling while its held-out loss rose.")
    figures = f"{rise.perplexity_before:.5g}, and {rise.perplexity:.5g} at the end"
    figures += f" ({percent_change(rise.perplexity_ratio)})"
    if inputs.settings.reward:
        figures = f"a held-out reward of {0 - rise.loss_before:.4g}, and {0 - rise.loss:.4g} at the end"
    elif history.judged is history.objective:
        figures = f"a held-out loss of {rise.loss_before:.4g}, and {rise.loss:.4g} at the end"
    if inputs.settings.keep_best and best == 0:
        gain = "raised the held-out reward" if inputs.settings.reward else "lowered the held-out loss"
        lines.append(f"No step {gain}, so the weights are written as they were.")
    elif inputs.settings.keep_best:
        lines.append(f"The weights are those of step {best:,}, the best: {figures}.")
    elif history.written_step == best:
        lines.append(
            f"The weights are those of step {best:,}, the best: {figures}. --no-keep-best writes the last."
        )
    elif is_real and best == 0:
        lines.append("No step that was scored beat the model as it was. Try a lower -lr, or --eval-every.")
    elif is_real and inputs.settings.keep_best is None:
        lines.append(
            f"Step {best:,} had {figures}. The last step is kept, as it gets no fewer answers right."
        )
    elif is_real:
        lines.append(
            f"An earlier step was better. Step {best:,} had {figures}. "
            f"--keep-best writes the best one, and --steps {best} ends the run there."
        )
    elif best and rise.loss > rise.loss_before:
        lines.append(f"Step {best:,} was a little better, within the noise: {figures}.")
    return overfitted, lines


def _late_fall(history: History) -> float:
    """Of the held-out loss since about the middle. Without a score there, the training loss stands in."""
    scores = history.judged.losses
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


def still_improving(
    inputs: Inputs, history: History, change: Change | None, rate: float | None
) -> tuple[bool, list[str]]:
    """Whether the run is undertrained, and what would take it further."""
    if change is None or rate is None or history.judged.best_step != history.steps:
        return False, []
    whole_fall = change.loss_before - change.loss
    if (
        change.verdict == "worse"
        or whole_fall <= 0
        or _late_fall(history) < LATE_FALL * min(whole_fall, change.loss)
    ):
        return False, []
    usual = usual_rate(inputs)
    epochs = history.steps / inputs.data.steps_per_epoch
    finding = "its held-out loss was still falling at the end"
    if rate <= usual / 3 and inputs.settings.learning_rate != "auto":
        return True, [f"The model is undertrained: {finding}. Try -lr {usual:.2g}, or -lr auto."]
    last_losses = list(history.by_step("loss").values())[-max(1, history.steps // 5) :]
    if statistics.fmean(last_losses) < MEMORIZING * change.loss:
        return False, []
    if rate >= 2.5 * usual and inputs.settings.learning_rate != "auto":
        return False, [f"The run may have been unstable, as its rate is high and {finding}. Try -lr auto."]
    longer = f"-epochs {max(2, math.ceil(2 * epochs))}" if epochs >= 1 else "a longer run"
    if epochs <= 1:
        return True, [f"The model is undertrained: {finding}. Try {longer}."]
    return False, [f"More training may help, as {finding}. Try {longer}."]
