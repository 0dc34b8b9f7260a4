"""What has happened in a run, as the lines of its log. A checkpoint holds them, so the log can be remade."""

from collections.abc import Sequence
from typing import Any

from nbllm.errors import NbllmError
from nbllm.evaluation.intervals import Change
from nbllm.evaluation.measures import Measure
from nbllm.inference.scoring import Score
from nbllm.progress import Phase, Progress, Stopwatch
from nbllm.runtime.program import Timing
from nbllm.settings import FinetuneSettings
from nbllm.training.checkpoints.schema import Checkpoint
from nbllm.training.logs import Line, logs_of
from nbllm.training.step import Outcome

#: A rise of the loss that is taken seriously though the data is too little for an interval.
LARGE_RISE = 1.1


def is_clear_rise(rise: Change) -> bool:
    return rise.verdict == "worse" or (not rise.interval and rise.perplexity_ratio > LARGE_RISE)


class Track:
    """One text's scores as the run goes. The keys of its figures in the log begin with `prefix`."""

    def __init__(self, prefix: str, figure: str) -> None:
        self.prefix = prefix
        #: The figure whose lowest value is best, and that figure by step.
        self.figure = figure
        self.losses: dict[int, float] = {}
        #: Only the first, the best and the latest step keep their measures.
        self.measures: dict[int, Measure] = {}
        #: Every pass scores the windows that the first one had time for.
        self.windows: int | None = None
        #: If a run began to keep its best weights on resuming, those of the steps before this are gone.
        self.first_kept = 0

    @property
    def _candidates(self) -> list[int]:
        return [step for step in self.losses if step == 0 or step >= self.first_kept]

    @property
    def best_step(self) -> int | None:
        return min(self._candidates, key=self.losses.__getitem__, default=None)

    @property
    def scores_since_best(self) -> int:
        best = self.best_step or 0
        return sum(step > best for step in self._candidates)


class History:
    def __init__(
        self, settings: FinetuneSettings, judged_figure: str, saved: Checkpoint | None, stopwatch: Stopwatch
    ) -> None:
        #: The time since the run began or resumed.
        self.stopwatch = stopwatch
        self.lines: list[Line] = []
        #: The held-out track decides the best step.
        self.held_out = Track("val", judged_figure)
        self.watched = Track("watch", "loss")
        self.tracks: dict[Phase, Track] = {"held-out": self.held_out, "watched": self.watched}
        self.steps = 0
        self.tokens = 0
        self.tokens_read = 0
        #: The time in training steps alone.
        self.seconds = 0.0
        #: The ops' times for --profile, since the run began or resumed.
        self.timings = list[Timing]() if settings.profile else None
        self._logs = logs_of(settings)
        #: The epoch of the last step since the run began or resumed, and the steps' scores in it.
        self._epoch = 0
        self._epoch_score = Score()
        self._keep_best = settings.keep_best
        if saved:
            self._restore(saved)

    def _restore(self, saved: Checkpoint) -> None:
        for line in saved.history:
            self._add(line)
        for phase, step, measure in saved.measures:
            if self.tracks[phase].figure in measure.units:
                self.tracks[phase].measures[step] = measure
        if self._keep_best is not False:
            self.held_out.first_kept = self.steps if saved.best_step is None else saved.first_kept

    @property
    def rise_since_best(self) -> Change | None:
        """The change in the judged figure from the best step to the last. None if they are the same step."""
        track = self.held_out
        best = track.best_step
        if best is None or best == self.steps or not track.measures.keys() >= {best, self.steps}:
            return None
        return track.measures[best].change_to(track.measures[self.steps], track.figure)

    @property
    def written_step(self) -> int:
        """The step whose weights are the result."""
        best = self.held_out.best_step
        if self._keep_best and best is not None:
            return best
        rise = self.rise_since_best
        if self._keep_best is False or not (best and rise and is_clear_rise(rise)):
            return self.steps
        # A model that grows sure of itself has a higher loss, though it may get more answers right.
        right_then, right_now = (sum(self.held_out.measures[step].rights) for step in (best, self.steps))
        return self.steps if right_now and right_now >= right_then else best

    def description(self) -> dict[str, Any]:
        measures = [
            (phase, step, x) for phase, track in self.tracks.items() for step, x in track.measures.items()
        ]
        return {"history": self.lines, "measures": measures, "first_kept": self.held_out.first_kept}

    def _add(self, line: Line) -> None:
        self.lines.append(line)
        if "step" in line:
            self.steps = line["step"]
            self.tokens += line["tokens"]
            self.seconds += line["seconds"]
            self.tokens_read += line["tokens_read"]
        for track in self.tracks.values():
            if (key := f"{track.prefix}_{track.figure}") in line:
                track.losses[line["after_step"]] = line[key]
                track.windows = line[f"{track.prefix}_windows"]

    def add_step(self, epoch: int, outcome: Outcome, seconds: float) -> None:
        score = outcome.score
        self._epoch_score = score + (self._epoch_score if epoch == self._epoch else Score())
        self._epoch = epoch
        line = {"step": self.steps + 1, "epoch": epoch, "loss": outcome.loss, "lr": outcome.learning_rate}
        accuracy = score.accuracy if score.tokens else 0.0  # a step may have had nothing to learn from
        line |= {"tokens": score.tokens, "tokens_read": outcome.tokens_read, "accuracy": accuracy}
        self._add(line | {"grad_norm": outcome.gradient_norm, "seconds": seconds, **outcome.figures})

    def add_measure(self, track: Track, measure: Measure) -> None:
        if not all(map(measure.is_of_same_data, track.measures.values())):
            raise NbllmError("The checkpoint is damaged: its scores are of other windows.")
        figures = measure.figures | {"windows": measure.windows}
        self._add({"after_step": self.steps} | {f"{track.prefix}_{name}": x for name, x in figures.items()})
        kept = 0, self.held_out.best_step
        track.measures = {step: x for step, x in track.measures.items() if step in kept} | {
            self.steps: measure
        }

    def by_step(self, key: str) -> dict[int, float]:
        """One figure of every training step that has it."""
        return {line["step"]: line[key] for line in self.lines if "step" in line and key in line}

    def by_score(self, key: str) -> dict[int, float]:
        """One figure of every evaluation that has it."""
        return {line["after_step"]: line[key] for line in self.lines if "after_step" in line and key in line}

    @property
    def tokens_per_s(self) -> float:
        return self.tokens_read / self.seconds if self.steps else 0.0

    def progress(self, total: int, last_figures: Sequence[str]) -> Progress:
        """Reports the last step, with these of its figures or else with the epoch's mean loss."""
        left = self.seconds / self.steps * (total - self.steps)
        last = self.lines[-1]
        figures = {"epoch": self._epoch, "tokens_per_s": self.tokens_per_s, "learning_rate": last["lr"]}
        if not last_figures:
            return self._epoch_score.progress("train", self.steps, total, seconds_left=left, **figures)
        figures |= {key: last.get(key) for key in last_figures}
        return Progress(phase="train", done=self.steps, total=total, seconds_left=left, **figures)

    def write_log(self) -> None:
        for log in self._logs:
            log.catch_up(self.lines)
