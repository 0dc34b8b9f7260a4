"""What has happened in a run, as the lines of its log. A checkpoint holds them, so the log can be remade."""

from collections.abc import Mapping
from typing import Any

from nbllm.errors import NbllmError
from nbllm.evaluation.intervals import Change, UnitLosses
from nbllm.evaluation.scoring import Score, Scored
from nbllm.progress import Phase, Progress
from nbllm.runtime.program import Timing
from nbllm.settings import FinetuneSettings
from nbllm.training.logs import Line, logs_of
from nbllm.training.objectives.base import Judged
from nbllm.training.step import Outcome

#: A rise of the loss that is taken seriously though the data is too little for an interval.
LARGE_RISE = 1.1


def is_clear_rise(rise: Change) -> bool:
    return rise.verdict == "worse" or (not rise.interval and rise.perplexity_ratio > LARGE_RISE)


class Track:
    """One figure of one text as the run goes. Its key in the log is PREFIX_FIGURE."""

    def __init__(self, prefix: str, figure: str = "loss") -> None:
        self.prefix = prefix
        self.key = f"{prefix}_{figure}"
        #: These are by step. Only the first, the best and the latest keep each window's or sample's loss.
        self.losses: dict[int, float] = {}
        self.units: dict[int, UnitLosses] = {}
        #: At the same steps, whether each held-out reply was right.
        self.rights: dict[int, list[bool]] = {}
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
    def __init__(self, settings: FinetuneSettings, saved: Mapping[str, Any]) -> None:
        """`saved` is a checkpoint's description, or empty."""
        self.lines: list[Line] = []
        self.held_out = Track("val")
        self.watched = Track("watch")
        self.tracks: dict[Phase, Track] = {"held-out": self.held_out, "watched": self.watched}
        #: With a teacher, the held-out data also has the columns of `Divergences.figures`.
        #: With preferences or rewards, it has only the objective.
        self.divergence = Track("val", "kl")
        self.objective = Track("val", "objective")
        self._all: dict[str, Track] = {"divergence": self.divergence, "objective": self.objective}
        self._all.update(self.tracks.items())
        #: It decides the best step and the verdict.
        self.judged = (
            self.held_out
            if settings.teacher is None and not settings.learns_from_feedback
            else self.objective
        )
        self._learns_from_feedback = settings.learns_from_feedback
        self.steps = self.tokens = self.tokens_read = 0
        #: In training steps alone.
        self.seconds = 0.0
        #: For --profile, since the run began or resumed.
        self.timings = list[Timing]() if settings.profile else None
        self._logs = logs_of(settings)
        #: The epoch of the last step since the run began or resumed, and the steps' scores in it.
        self._epoch = 0
        self._epoch_score = Score()
        for line in saved.get("history", ()):
            self._add(line)
        for phase, step, units in saved.get("unit_losses", ()):
            self._all[phase].units[step] = UnitLosses(**units)
        self.held_out.rights = dict(saved.get("right_answers", ()))
        self._keep_best = settings.keep_best
        if saved and settings.keep_best is not False:
            has_kept = saved["best_step"] is not None
            self.judged.first_kept = saved.get("first_kept", 0) if has_kept else self.steps

    @property
    def rise_since_best(self) -> Change | None:
        """Of the held-out loss, from the best step to the last. None if they are the same step."""
        units = self.judged.units
        best = self.judged.best_step
        if best is None or best == self.steps or not units.keys() >= {best, self.steps}:
            return None
        return Change.between(units[best], units[self.steps])

    @property
    def written_step(self) -> int:
        """The step whose weights are the result."""
        best = self.judged.best_step
        if self._keep_best and best is not None:
            return best
        rise = self.rise_since_best
        if self._keep_best is False or not (best and rise and is_clear_rise(rise)):
            return self.steps
        # A model that grows sure of itself has a higher loss, though it may get more answers right.
        right_then, right_now = (sum(self.held_out.rights.get(step, ())) for step in (best, self.steps))
        return self.steps if right_now and right_now >= right_then else best

    def description(self) -> dict[str, Any]:
        units = [
            (phase, step, vars(x)) for phase, track in self._all.items() for step, x in track.units.items()
        ]
        return {
            "history": self.lines,
            "unit_losses": units,
            "right_answers": list(self.held_out.rights.items()),
            "first_kept": self.judged.first_kept,
        }

    def _add(self, line: Line) -> None:
        self.lines.append(line)
        if "step" in line:
            self.steps = line["step"]
            self.tokens = self.tokens + line["tokens"]
            self.seconds += line["seconds"]
            self.tokens_read += line["tokens_read"]
        for track in self._all.values():
            if track.key in line and (f"{track.prefix}_loss" in line or track is self.objective):
                track.losses[line["after_step"]] = line[track.key]
                track.windows = line[f"{track.prefix}_windows"]

    def add_step(self, epoch: int, outcome: Outcome, seconds: float) -> None:
        score = outcome.score
        self._epoch_score = score + (self._epoch_score if epoch == self._epoch else Score())
        self._epoch = epoch
        line = {"step": self.steps + 1, "epoch": epoch, "loss": outcome.loss, "lr": outcome.learning_rate}
        accuracy = score.accuracy if score.tokens else 0.0  # GRPO may have had nothing to learn from
        line |= {"tokens": score.tokens, "tokens_read": outcome.tokens_read, "accuracy": accuracy}
        self._add(line | {"grad_norm": outcome.gradient_norm, "seconds": seconds, **outcome.figures})

    def add_score(self, track: Track, scored: Scored, rights: list[bool]) -> None:
        score = scored.score
        windows = len(scored.windows)
        figures = {"loss": score.loss, "stderr": score.stderr, "accuracy": score.accuracy, "windows": windows}
        if rights:
            figures["exact"] = sum(rights) / len(rights)
        line = {"after_step": self.steps} | {f"{track.prefix}_{name}": x for name, x in figures.items()}
        more = dict(zip((self.divergence, self.objective), scored.figures_by_unit, strict=False))
        self._add(line | {each.key: units.loss for each, units in more.items()})
        for each, latest in ({track: scored.by_unit} | more).items():
            self._keep_units(each, latest)
        kept = 0, self.judged.best_step
        track.rights = {step: x for step, x in track.rights.items() if step in kept} | {self.steps: rights}

    def add_judged(self, judged: Judged) -> None:
        figures = {"objective": judged.units.loss, "windows": judged.windows, **judged.figures}
        self._add({"after_step": self.steps} | {f"val_{name}": x for name, x in figures.items()})
        self._keep_units(self.objective, judged.units)

    def _keep_units(self, track: Track, latest: UnitLosses) -> None:
        if any(earlier.counts != latest.counts for earlier in track.units.values()):
            raise NbllmError("The checkpoint is damaged: its scores are of other windows.")
        kept = 0, self.judged.best_step
        track.units = {step: x for step, x in track.units.items() if step in kept} | {self.steps: latest}

    def by_step(self, key: str) -> dict[int, float]:
        """One figure of every training step that has it."""
        return {line["step"]: line[key] for line in self.lines if "step" in line and key in line}

    def by_score(self, key: str) -> dict[int, float]:
        """One figure of every evaluation that has it."""
        return {line["after_step"]: line[key] for line in self.lines if "after_step" in line and key in line}

    @property
    def tokens_per_s(self) -> float:
        return self.tokens_read / self.seconds if self.steps else 0.0

    def progress(self, total: int) -> Progress:
        """Just after a step."""
        left = self.seconds / self.steps * (total - self.steps)
        last = self.lines[-1]
        figures = {"epoch": self._epoch, "tokens_per_s": self.tokens_per_s, "learning_rate": last["lr"]}
        if not self._learns_from_feedback:
            return self._epoch_score.progress("train", self.steps, total, seconds_left=left, **figures)
        figures |= {key: last.get(key) for key in ("loss", "accuracy", "ranked", "reward")}
        return Progress(phase="train", done=self.steps, total=total, seconds_left=left, **figures)

    def write_log(self) -> None:
        for log in self._logs:
            log.catch_up(self.lines)
