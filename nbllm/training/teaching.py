"""Runs a teacher once over the windows that a run will use, before its student takes any memory."""

import logging
import math
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbllm import cluster, custody
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.errors import Cancel, NotFiniteError
from nbllm.evaluation.scoring import run_batch
from nbllm.evaluation.teacher import Teacher
from nbllm.evaluation.teacher_cache import PATTERN, TeacherCache
from nbllm.formats.output import check_space
from nbllm.formats.snapshot import digest
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.body import Body
from nbllm.models.weights import Weights
from nbllm.planning.budget import Budget, Plan, micro_batches, start
from nbllm.progress import OnProgress, Progress
from nbllm.runtime.program import Program
from nbllm.text.batches import Batch, in_groups
from nbllm.training.checkpoints.store import CheckpointStore
from nbllm.training.history import History
from nbllm.training.inputs import Inputs
from nbllm.training.pace import Pace
from nbllm.training.plan import step_seconds, timer_for
from nbllm.training.rate_search import scoring_windows, trial_steps
from nbllm.training.step import Step
from nbllm.units import format_bytes

log = logging.getLogger(__name__)

STATES = "states"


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


def plan_teacher(
    inputs: Inputs, dry_run: bool = False, assumed_gpu_memory: int | None = None
) -> Plan[HiddenStates] | None:
    data = inputs.data
    settings = inputs.settings
    if data.teacher is None:
        return None
    model = data.teacher.model

    def work(windows: int) -> HiddenStates:
        weights = Weights(model.file, model.tuning)
        rows = windows * data.window_length
        return HiddenStates(Body(weights, rows, data.context, share_prefix=settings.share_prefix), windows)

    budget = Budget(settings, assumed_gpu_memory)
    plan = budget.choose(map(work, micro_batches(settings, data.window_length, len(data.training))))
    way_out = "That is for the teacher, which can be a quantized file too."
    return plan if dry_run else budget.checked(plan, lambda: way_out)


def taught_windows(inputs: Inputs, steps: int) -> list[int]:
    """Those that so many steps train on, in the order in which they first do."""
    data = inputs.data
    return [at for done in range(min(steps, data.steps_per_epoch)) for at in data.windows_of_step(done)]


def _open_cache(inputs: Inputs, teacher: Teacher, store: CheckpointStore) -> TeacherCache:
    """The ranks may share no folder, so each of the others has a temporary copy of the first's."""
    ranks = cluster.current()
    folder = store.folder
    identity = digest(teacher.digest, inputs.data.context, inputs.settings.matmul)
    ranks.on_first(lambda: store.claim(create=True))
    if not ranks.is_first:
        temporary = tempfile.TemporaryDirectory(prefix="nbllm-", ignore_cleanup_errors=True)
        custody.at_exit(temporary.cleanup)
        folder = Path(temporary.name)
    for path in ranks.agreed(sorted(folder.glob(PATTERN))) if ranks.size > 1 else ():
        content = ranks.on_first(path.read_bytes)
        if not ranks.is_first:
            (folder / path.name).write_bytes(content)
    return TeacherCache(folder, identity, teacher.width)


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
            count = count + len(chosen)
            self._done = self._done + len(chosen)
            if not self._teacher.cache.holds(windows.segments(chosen)):
                self._compute(windows, chosen)
                self._total = max(self._total, self._done)  # the trials of -lr auto may add a few
                left = self._seconds / self._computed * (self._total - self._done)
                place = Progress(phase="teacher", done=self._done, total=self._total, seconds_left=left)
                self._on_progress(replace(place, tokens_per_s=self._tokens / self._seconds))
            yield count


def _announce(inputs: Inputs, teacher: Teacher, order: Sequence[int]) -> None:
    data = inputs.data
    cache = teacher.cache
    size = 4 * teacher.width * int(data.held_out.targets.sum() + data.training.targets[list(order)].sum())
    cached = sum(path.stat().st_size for path in cache.folder.glob(PATTERN))
    if inputs.settings.max_seconds == math.inf:  # or else it may get through far fewer windows
        check_space(cache.folder / PATTERN, size - cached, f"The teacher's cache goes to {cache.folder}. It")
    log.info(
        "The teacher %s runs first. Its cache in %s takes up to %s%s.",
        teacher.model.name,
        cache.folder,
        format_bytes(size),
        f", and {format_bytes(cached)} is there already" if cached else "",
    )


def _teach_held_out(inputs: Inputs, teaching: _Pass, history: History, pace: Pace) -> None:
    """A resumed run needs just the windows that it has been scoring."""
    windows = inputs.data.held_out.first(history.held_out.windows)
    started = time.monotonic()
    allowance = math.inf if history.held_out.windows else pace.evaluation_allowance
    for count in teaching.over(windows, range(len(windows))):
        if count < len(windows) and cluster.current().agreed(time.monotonic() - started > allowance):
            log.info(
                "--max-time leaves the teacher room for %d of the %d held-out windows.", count, len(windows)
            )
            inputs.data.hold_out_only(count)
            return


def _teach_steps(
    inputs: Inputs, student: Plan[Step], teaching: _Pass, order: Sequence[int], done: int, pace: Pace
) -> None:
    """Under --max-time, it stops once the student has as many steps as the rest of the time allows."""
    data = inputs.data
    timer = timer_for(data, student.placed, student.work.body) if pace.seconds_left < math.inf else None
    seconds = step_seconds(data, student.work, timer) if timer else 0.0
    for count in teaching.over(data.training, order):
        steps = count // data.windows_per_step
        is_enough = done < steps and (steps - done) * seconds >= pace.seconds_left
        if count < len(order) and cluster.current().agreed(is_enough):
            pace.planned = steps
            return


def run_teacher(
    inputs: Inputs,
    student: Plan[Step],
    store: CheckpointStore,
    history: History,
    pace: Pace,
    on_progress: OnProgress,
) -> None:
    data = inputs.data
    teacher = inputs.data.teacher
    plan = plan_teacher(inputs)
    if not (teacher and plan):
        return
    teacher.cache = _open_cache(inputs, teacher, store)
    order = taught_windows(inputs, data.steps)
    cluster.current().on_first(lambda: _announce(inputs, teacher, order))
    teaching = _Pass(teacher, plan, len(data.held_out) + len(order), on_progress)
    try:
        _teach_held_out(inputs, teaching, history, pace)
        _teach_steps(inputs, student, teaching, order, history.steps, pace)
        if inputs.settings.learning_rate == "auto" and not inputs.resumed:
            deque(teaching.over(data.training, scoring_windows(data, trial_steps(pace.planned))), maxlen=0)
    except Cancel:
        teacher.cache.flush()
        log.info(
            "The teacher's work so far is kept in %s, and the same command goes on with it.", store.folder
        )
        raise
    teacher.cache.flush()
