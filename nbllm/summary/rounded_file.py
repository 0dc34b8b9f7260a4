"""Writes a model in its quantized types: rounded with data, and with --steps distilled too."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from nbllm import host
from nbllm.datasets.pack.windows import Windows
from nbllm.evaluation.candidates import Candidate
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.model_file import ModelFile
from nbllm.progress import OnProgress
from nbllm.quantizing.calibration import RoundingData, general_text
from nbllm.quantizing.layers import Task
from nbllm.quantizing.model import Rounded, require_roundable, round_model
from nbllm.settings.writing import RoundingSettings
from nbllm.summary.wording import describe_divergence
from nbllm.training.distilling import Distillation, Distilled


@dataclass(frozen=True)
class Rounding:
    task: Task
    #: It predicts as the task's exact model does, and runs in its stored types.
    teacher: Candidate
    #: It writes the general text.
    writer: ModelFile
    #: It is given the statistics of a fresh rounding. If it must have them, none is taken from a cache.
    on_rounded: Callable[[Rounded], None] = lambda _: None
    needs_statistics: bool = False
    #: When the job began, from which --max-time counts.
    started: float | None = None


@dataclass(frozen=True)
class RoundedFile:
    #: What the file is to be checked on.
    data: RoundingData | None
    general: Windows | None = None
    distilled: Distilled | None = None

    @property
    def findings(self) -> list[str]:
        if not (distilled := self.distilled):
            return []
        if not distilled.best_step:
            return [
                "No step did better than rounding alone, so the file is as it was rounded. Try a lower -lr."
            ]
        steps = f"{distilled.best_step:,} step{'' if distilled.best_step == 1 else 's'}"
        if distilled.best_step < distilled.steps:
            steps += f", the best of {distilled.steps:,}"
        return [f"Distilled for {steps}. Held-out KL divergence: {describe_divergence(distilled)}."]


def write_rounded(
    rounding: Rounding,
    data: RoundingData | None,
    output: Path,
    settings: RoundingSettings,
    on_progress: OnProgress | None,
) -> RoundedFile:
    task = rounding.task
    started = rounding.started or time.monotonic()
    distillation = Distillation(task, rounding.teacher, data, output, settings) if settings.steps else None
    require_roundable(task)
    general = general_text(rounding.writer, data, settings)

    def rounded_model() -> ModelFile:
        rounded = round_model(task, data, general.mixed, settings, on_progress)
        rounding.on_rounded(rounded)
        return rounded.model

    if not (distillation and data):
        write_gguf(rounded_model(), output)
        host.release_freed_memory()
        return RoundedFile(data, general.checked)
    may_reuse = not rounding.needs_statistics
    distilled = distillation.run(rounded_model, general.mixed_exchanges, started, on_progress, may_reuse)
    return RoundedFile(replace(data, held_out=distillation.held_out), general.checked, distilled)
