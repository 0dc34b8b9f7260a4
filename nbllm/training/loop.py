"""The training loop."""

import math
import time

from nbllm.errors import NbllmError
from nbllm.evaluation.scores import Score
from nbllm.evaluation.scoring import NotFiniteError, score_windows
from nbllm.runtime.program import Program
from nbllm.settings import FinetuneSettings
from nbllm.training.data import TrainingData
from nbllm.training.reporter import Reporter
from nbllm.training.schedule import learning_rate
from nbllm.training.step import TrainingStep


def train(
    program: Program, step: TrainingStep, data: TrainingData, settings: FinetuneSettings, report: Reporter
) -> None:
    def score_held_out() -> None:
        if data.held_out:
            try:
                scores, _ = score_windows(
                    step.network, program, data.held_out, "held-out", report.on_progress
                )
            except NotFiniteError:
                raise _not_finite("held-out loss", report.steps) from None
            report.held_out(sum(scores, Score()))

    score_held_out()
    for epoch in range(data.epochs):
        for windows in data.epoch(epoch)[: data.steps - report.steps]:
            rate = learning_rate(settings, report.steps, data.steps, data.steps_per_epoch)
            start = time.perf_counter()
            score, gradient_norm = step.run(program, windows, report.steps + 1, rate)
            if not math.isfinite(score.loss + gradient_norm):
                raise _not_finite("gradient" if math.isfinite(score.loss) else "loss", report.steps)
            report.trained(epoch + 1, score, gradient_norm, rate, time.perf_counter() - start)
        score_held_out()


def _not_finite(quantity: str, steps_done: int) -> NbllmError:
    if steps_done == 0:
        return NbllmError(
            f"The {quantity} is not finite before any training: the model's weights are damaged."
        )
    return NbllmError(
        f"The {quantity} is not finite after step {steps_done}, so the run stopped and nothing was saved. "
        "Try a lower learning rate (-lr)."
    )
