"""Distillation: the model learns a teacher's predictions on the data.

The teacher runs once over the windows that the run will use, before its student takes any memory. After that,
only its head and its cached hidden states are needed.
"""

import logging
import math
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import gguf
import numpy as np

from nbllm import cluster, file_guards
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.errors import Cancel, NbllmError, NotFiniteError
from nbllm.evaluation.intervals import Change, DivergenceChange, describe_divergence
from nbllm.evaluation.measures import Measure
from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import check_space
from nbllm.formats.snapshot import digest
from nbllm.graph.ops import Teaching
from nbllm.graph.tensor import Role, Tensor
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.opening import TOKENS, open_compared, vocabulary_difference
from nbllm.inference.scoring import Scored, TokenLosses, run_batch
from nbllm.methods.supervised import CrossEntropy, Supervised
from nbllm.methods.teacher_cache import PATTERN, TeacherCache
from nbllm.models.body import Body
from nbllm.planning.budget import Budget, Plan, micro_batches, start
from nbllm.progress import OnProgress, Progress
from nbllm.runtime.program import Program
from nbllm.settings import FinetuneSettings, PathLike
from nbllm.settings.running import ModelSettings
from nbllm.text.batches import Batch, in_groups
from nbllm.training.checkpoints.schema import Checkpoint
from nbllm.training.checkpoints.store import CheckpointStore
from nbllm.training.data import TrainingData
from nbllm.training.history import History
from nbllm.training.material import Material
from nbllm.training.method import Conclusion, Evidence, Method, Preparation
from nbllm.training.objective import Objective
from nbllm.training.pace import Pace
from nbllm.training.plan import step_seconds, timer_for
from nbllm.training.run import Run
from nbllm.training.step import Step
from nbllm.units import format_bytes

log = logging.getLogger(__name__)

STATES = "states"


def _real_tokens(model: ModelFile) -> list[str]:
    """The sizes of one family often pad the same vocabulary to different lengths."""
    tokens = list(model.get_list(TOKENS, str))
    kinds = model.get("tokenizer.ggml.token_type", list, [])
    unused = {at for at, kind in enumerate(kinds) if kind == gguf.TokenType.UNUSED}
    while tokens and (len(tokens) - 1 in unused or re.fullmatch(r"\[PAD\d+]", tokens[-1])):
        tokens.pop()
    return tokens


def open_teacher(name: PathLike, base: LoadedModel, settings: ModelSettings) -> LoadedModel:
    """Opens a model, or an adapter of the student."""
    student = base.file
    teacher = open_compared(name, base, settings, pairs_tokens=False)
    cause = vocabulary_difference(student.get_list(TOKENS, str), teacher.file.get_list(TOKENS, str))
    if cause and _real_tokens(student) != _real_tokens(teacher.file):
        raise NbllmError(
            f"The teacher {os.fspath(name)} has another vocabulary than {student.name} ({cause}), so their "
            "predictions cannot be compared. Let it write the replies instead, with "
            "`nbllm generate -m TEACHER --prompts PROMPTS -o replies.jsonl`, and train on that file "
            "without --teacher."
        )
    return teacher


class Teacher:
    #: The cache is opened once the run has a folder for it.
    cache: TeacherCache

    def __init__(self, model: LoadedModel, temperature: float, weight: float) -> None:
        self.model = model
        self._weights = model.new_weights()
        self.head = Body(self._weights).head
        self.teaching = Teaching(temperature, weight, self.head.cap)
        self.width = self.head.weight.shape[1]

    def inputs_for(self, student: Body) -> tuple[Tensor, Tensor]:
        """A tensor for its states, and its head, which becomes one of the student's weights."""
        student.weights.borrow("output_of_teacher.weight", self.head.weight, self._weights)
        return Tensor("teacher", (student.hidden.shape[0], self.width), role=Role.INPUT), self.head.weight


class _WithStates(TokenLosses):
    _teacher: Teacher
    _states: Tensor

    def run(self, program: Program, graph: str, batch: Batch) -> tuple[Array, Array]:
        program.write(self._states, self._teacher.cache.states_of(batch))
        return super().run(program, graph, batch)


class TaughtLosses(_WithStates):
    """What a student trains on: the KL divergence at the temperature, with any share of cross-entropy."""

    def __init__(self, body: Body, teacher: Teacher) -> None:
        self._teacher = teacher
        self._states, head = teacher.inputs_for(body)
        super().__init__(body, self._states, head, teaching=teacher.teaching)


class Divergences(_WithStates):
    """What a student is scored by: the cross-entropy, and beside it the KL divergence with no temperature."""

    name = "divergence"

    def __init__(self, body: Body, teacher: Teacher) -> None:
        super().__init__(body)
        self._teacher = teacher
        self._states, head = teacher.inputs_for(body)
        plain = replace(teacher.teaching, temperature=1, weight=1)
        self._divergences, _ = self._add_losses((self._states, head), plain)

    def figures(self, program: Program, batch: Batch) -> Array:
        """The KL divergence, and its mix with the cross-entropy in the shares that train."""
        results = self._divergences, self.losses
        divergences, losses = (program.read(each)[: batch.count].astype(np.float64) for each in results)
        weight = self._teacher.teaching.weight
        return np.column_stack([divergences, weight * divergences + (1 - weight) * losses])


class _Taught(CrossEntropy):
    """The mean KL divergence from the teacher over a step's targets."""

    def __init__(self, data: TrainingData, settings: FinetuneSettings, teacher: Teacher) -> None:
        super().__init__(data, settings)
        self._teacher = teacher

    def build(self, cross_entropy: TokenLosses) -> TokenLosses:
        return TaughtLosses(cross_entropy.body, self._teacher)

    def held_out(self, cross_entropy: TokenLosses) -> TokenLosses:
        return Divergences(cross_entropy.body, self._teacher)


class HiddenStates:
    """The workload of a teacher: its body, without the head."""

    def __init__(self, body: Body, windows_at_once: int) -> None:
        self.body = body
        self.weights = body.weights
        self.windows_at_once = windows_at_once
        self.graphs = {STATES: body.graph}
        self.on_host: list[Tensor] = []
        self.at_head: list[Tensor] = []
        body.hidden.role = Role.RESULT


class _Pass:
    """Fills the cache. The teacher is loaded only if the cache lacks something."""

    def __init__(
        self, teacher: Teacher, plan: Plan[HiddenStates], total: int, on_progress: OnProgress
    ) -> None:
        self._teacher = teacher
        self._plan = plan
        self._on_progress = on_progress
        self._program: Program | None = None
        self._total = total
        self._done = 0
        self._computed = 0
        self._tokens = 0
        self._seconds = 0.0

    def _states(self, batch: Batch) -> Array:
        body = self._plan.work.body
        assert self._program
        run_batch(body, self._program, STATES, batch)
        return np.array(self._program.read(body.hidden)[: batch.count])

    def _compute(self, windows: Windows, chosen: Sequence[int]) -> None:
        ranks = cluster.current()
        work = self._plan.work
        self._program = self._program or start(self._plan)
        shares = [windows.segments(chosen[rank :: ranks.size]) for rank in range(ranks.size)]
        started = time.perf_counter()
        own = self._states(Batch(shares[ranks.rank], work.body.rows, work.body.sharing_limit))
        for segments, states in zip(shares, ranks.gather(own), strict=True):
            if not np.isfinite(states).all():
                name = self._teacher.model.name
                raise NotFiniteError(f"The teacher {name} gives values that are not finite: it is damaged.")
            if segments:
                self._teacher.cache.add(segments, states)
        self._seconds += time.perf_counter() - started
        self._computed += len(chosen)
        self._tokens += int(windows.lengths[list(chosen)].sum())

    def over(self, windows: Windows, order: Sequence[int]) -> Iterator[int]:
        """Yields how many of them are done, so that the caller can stop."""
        count = 0
        for chosen in in_groups(order, self._plan.work.windows_at_once * cluster.current().size):
            count += len(chosen)
            self._done += len(chosen)
            if not self._teacher.cache.holds(windows.segments(chosen)):
                self._compute(windows, chosen)
                left = self._seconds / self._computed * (self._total - self._done)
                place = Progress(phase="teacher", done=self._done, total=self._total, seconds_left=left)
                self._on_progress(replace(place, tokens_per_s=self._tokens / self._seconds))
            yield count


class Distillation(Supervised):
    has_cross_entropies = False
    judged_figure = "objective"
    is_judged_by_answers = False
    main_chart = "loss", "val_objective"
    score_columns: ClassVar = {"KL divergence from the teacher": "val_kl"}

    def __init__(self, material: Material, run: Run, saved: Checkpoint | None) -> None:
        settings = run.settings
        assert settings.teacher is not None
        model = open_teacher(settings.teacher, material.base, settings)
        self.teacher = Teacher(model, settings.distill_temp, settings.distill_weight)
        super().__init__(material, run, saved)
        self.paths = model.paths

    def objective(self) -> Objective:
        return _Taught(self.data, self.settings, self.teacher)

    def contents(self) -> dict[str, str | None]:
        return {"the teacher": self.teacher.model.digest}

    def _plan(self, budget: Budget) -> Plan[HiddenStates]:
        data = self.data

        def work(windows: int) -> HiddenStates:
            weights = self.teacher.model.new_weights()
            rows = windows * data.window_length
            return HiddenStates(
                Body(weights, rows, data.context, share_prefix=self.settings.share_prefix), windows
            )

        return budget.choose(map(work, micro_batches(self.settings, data.window_length, len(data.training))))

    def preparation(self, student: Plan[Step], assumed_gpu_memory: int | None) -> Preparation:
        plan = self._plan(Budget(self.settings, assumed_gpu_memory))
        timer = timer_for(self.data, plan.placed, plan.work.body)
        seconds = timer(STATES) / plan.work.windows_at_once if timer else 0.0
        return Preparation(seconds, seconds, plan)

    def _open_cache(self, store: CheckpointStore) -> TeacherCache:
        """The ranks may share no folder, so each of the others has a temporary copy of the first's."""
        ranks = cluster.current()
        folder = store.folder
        identity = digest(self.teacher.model.digest, self.data.context, self.settings.matmul)
        ranks.on_first(lambda: store.claim(create=True))
        if not ranks.is_first:
            temporary = tempfile.TemporaryDirectory(prefix="nbllm-", ignore_cleanup_errors=True)
            file_guards.at_exit(temporary.cleanup)
            folder = Path(temporary.name)
        for path in ranks.agreed(sorted(folder.glob(PATTERN))) if ranks.size > 1 else ():
            content = ranks.on_first(path.read_bytes)
            if not ranks.is_first:
                (folder / path.name).write_bytes(content)
        return TeacherCache(folder, identity, self.teacher.width)

    def _announce(self, order: Sequence[int]) -> None:
        data = self.data
        folder = self.teacher.cache.folder
        size = (
            4
            * self.teacher.width
            * int(data.held_out.targets.sum() + data.training.targets[list(order)].sum())
        )
        cached = sum(path.stat().st_size for path in folder.glob(PATTERN))
        if self.settings.max_seconds == math.inf:  # or else it may get through far fewer windows
            check_space(folder / PATTERN, size - cached, f"The teacher's cache goes to {folder}. It")
        log.info(
            "The teacher %s runs first. Its cache in %s takes up to %s%s.",
            self.teacher.model.name,
            folder,
            format_bytes(size),
            f", and {format_bytes(cached)} is there already" if cached else "",
        )

    def _teach_held_out(self, teaching: _Pass, history: History, pace: Pace) -> None:
        """A resumed run needs just the windows that it has been scoring."""
        windows = self.data.held_out.first(history.held_out.windows)
        started = time.monotonic()
        allowance = math.inf if history.held_out.windows else pace.evaluation_allowance
        for count in teaching.over(windows, range(len(windows))):
            if count < len(windows) and cluster.current().agreed(time.monotonic() - started > allowance):
                log.info(
                    "--max-time leaves the teacher room for %d of the %d held-out windows.",
                    count,
                    len(windows),
                )
                self.data.hold_out_only(count)
                return

    def _teach_steps(
        self, student: Plan[Step], teaching: _Pass, order: Sequence[int], done: int, pace: Pace
    ) -> None:
        """Stops once the student has as many steps as the rest of --max-time allows."""
        data = self.data
        timer = timer_for(data, student.placed, student.work.body) if pace.seconds_left < math.inf else None
        seconds = step_seconds(data, student.work, timer) if timer else 0.0
        for count in teaching.over(data.training, order):
            steps = count // data.windows_per_step
            is_enough = done < steps and (steps - done) * seconds >= pace.seconds_left
            if count < len(order) and cluster.current().agreed(is_enough):
                pace.planned = steps
                return

    def before_loading(
        self,
        student: Plan[Step],
        store: CheckpointStore,
        history: History,
        pace: Pace,
        on_progress: OnProgress,
    ) -> None:
        data = self.data
        budget = Budget(self.settings)
        plan = budget.checked(
            self._plan(budget), lambda: "That is for the teacher, which can be a quantized file too."
        )
        self.teacher.cache = self._open_cache(store)
        order = data.first_windows(data.steps)
        cluster.current().on_first(lambda: self._announce(order))
        teaching = _Pass(self.teacher, plan, len(data.held_out) + len(order), on_progress)
        try:
            self._teach_held_out(teaching, history, pace)
            self._teach_steps(student, teaching, order, history.steps, pace)
        except Cancel:
            self.teacher.cache.flush()
            log.info(
                "The teacher's work so far is kept in %s, and the same command goes on with it.", store.folder
            )
            raise
        self.teacher.cache.flush()

    def finish(self, store: CheckpointStore) -> None:
        """The cache stays as long as the run's checkpoint does."""
        if not store.latest.exists():
            self.teacher.cache.remove()

    def measure_of(self, scored: Scored, done: int) -> Measure:
        measure = super().measure_of(scored, done)
        units = dict(zip(("kl", "objective"), scored.figures_by_unit, strict=True))
        figures = {name: each.loss for name, each in units.items()}
        return replace(measure, units=measure.units | units, figures=measure.figures | figures)

    def describe(self, measure: Measure) -> str:
        return f"KL divergence {measure.figures['kl']:.4g}, {super().describe(measure)}"

    def describe_rise(self, rise: Change) -> str:
        return Method.describe_rise(self, rise)

    def conclude(self, evidence: Evidence) -> Conclusion:
        conclusion = super().conclude(evidence)
        if evidence.measures is None:
            return conclusion
        change = DivergenceChange.between(*(each.units["kl"] for each in evidence.measures))
        divergence = f"Held-out KL divergence from the teacher: {describe_divergence(change)}."
        perplexity = conclusion.headline
        weight = self.settings.distill_weight
        if weight == 1:
            headline, details = divergence, [perplexity]
        elif weight == 0:
            headline, details = perplexity, [divergence]
        else:
            headline, details = f"{divergence} {perplexity}", []
        fields = conclusion.fields | {"teacher": change}
        return replace(conclusion, headline=headline, details=details + conclusion.details, fields=fields)
