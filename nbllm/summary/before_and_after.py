"""The model before a run and after it, as their files have them, and their held-out and watched scores."""

import copy
import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nbllm.datasets.pack.windows import Windows
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.intervals import UnitLosses
from nbllm.evaluation.scoring import Scorer, TokenLosses
from nbllm.evaluation.teacher import Divergences, Teacher
from nbllm.models.body import Body
from nbllm.models.loading import open_adapters, read_back
from nbllm.models.weights import Tuning
from nbllm.planning.budget import SoftLimit
from nbllm.progress import OnProgress, Phase
from nbllm.training.history import History
from nbllm.training.inputs import Inputs, base_of

log = logging.getLogger(__name__)


class Pass(NamedTuple):
    units: UnitLosses
    #: Whether each held-out reply is right.
    rights: list[bool]
    #: With a teacher: the KL divergence, and its mix with the cross-entropy.
    figures: list[UnitLosses]


class BeforeAndAfter:
    def __init__(self, inputs: Inputs, history: History, result: Path, rows: int) -> None:
        """`rows` is the run's micro-batch. No file is opened until its model is needed."""
        self._inputs = inputs
        self._history = history
        self._result = result
        self.settings = replace(
            inputs.settings, max_memory=SoftLimit.of(inputs.settings), micro_batch_size=rows
        )
        self._passes: dict[Phase, tuple[Pass, Pass]] = {}
        self._is_merged = False

    def with_merged(self, merged: Path) -> "BeforeAndAfter":
        """The same, where the model after the run is the file that has its adapter folded in."""
        models = copy.copy(self)
        models._result = merged
        models._is_merged = True
        models._passes = {}
        return models

    @property
    def before(self) -> Candidate:
        return base_of(self._inputs.model, self.settings)

    @property
    def after(self) -> Candidate:
        base = self._inputs.model
        result = self._result
        if self._inputs.weights.tuning.adapters and not self._is_merged:
            return Candidate(str(result), base, Tuning(open_adapters(base, result)))
        return Candidate(str(result), read_back(result, base), Tuning())

    def windows(self, phase: Phase) -> Windows:
        return self._inputs.data.scored[phase].first(self._history.tracks[phase].windows)

    def passes(self, phase: Phase, on_progress: OnProgress | None) -> tuple[Pass, Pass] | None:
        """Of the model as it was given and of the file as it was written. None if there is no such data."""
        inputs = self._inputs
        history = self._history
        if not history.tracks[phase].losses or phase not in inputs.data.scored:
            return None
        if phase not in self._passes:
            before = None if inputs.rounds_at_start else self._recorded(phase, 0)
            after = (
                None
                if inputs.rounds_at_end or self._is_merged
                else self._recorded(phase, history.written_step)
            )
            self._passes[phase] = (
                before or self._scored(self.before, phase, on_progress),
                after or self._scored(self.after, phase, on_progress),
            )
        return self._passes[phase]

    def _recorded(self, phase: Phase, step: int) -> Pass | None:
        track = self._history.tracks[phase]
        rights = track.rights.get(step, [])
        questions = self._inputs.replies.among(self.windows(phase)) if phase == "held-out" else []
        if step not in track.units or len(rights) != len(questions):
            return None
        more = (self._history.divergence, self._history.objective) if self._teacher_of(phase) else ()
        if not all(step in each.units for each in more):
            return None
        return Pass(track.units[step], rights, [each.units[step] for each in more])

    def _teacher_of(self, phase: Phase) -> Teacher | None:
        return self._inputs.data.teacher if phase == "held-out" else None

    def _scored(self, model: Candidate, phase: Phase, on_progress: OnProgress | None) -> Pass:
        log.info("Scoring the %s data with %s as it is on disk.", phase, model.name)
        teacher = self._teacher_of(phase)

        def losses_of(body: Body) -> TokenLosses:
            return Divergences(body, teacher) if teacher else TokenLosses(body)

        scorer = Scorer(
            model, self.windows(phase), self._inputs.data.context, self.settings, losses_of=losses_of
        )
        scored = scorer.run(on_progress, phase=phase)
        rights = self._inputs.replies.rights(scored) if phase == "held-out" else []
        return Pass(scored.by_unit, rights, scored.figures_by_unit)
