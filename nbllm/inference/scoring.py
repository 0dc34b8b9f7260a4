"""Runs windows through a model, and gives the loss of each of their targets."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbllm import cluster
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.errors import NbllmError, NotFiniteError
from nbllm.graph.extent import Extent
from nbllm.graph.graph import Graph
from nbllm.graph.ops import Teaching
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.blocks import Head
from nbllm.models.body import Body
from nbllm.models.weights import Weights
from nbllm.planning.budget import Budget, micro_batches, pays_to_keep_packed, start
from nbllm.planning.timing import OpProfile, profile_of
from nbllm.progress import OnProgress, Phase, Progress
from nbllm.runtime.program import Program, Timing
from nbllm.settings import BatchSettings, RunSettings
from nbllm.text.batches import Batch

#: The names in a program of the forward graph, and of the heads that turn hidden states into logits.
SCORE = "score"
OWN = "own"
REFERENCE = "reference"
#: The logits exist for so many rows at a time.
HEAD_ROWS = 128


def perplexity_of(loss: float) -> float:
    return math.exp(min(loss, 700))  # past that, a float overflows


@dataclass(frozen=True)
class UnitLosses:
    """The summed loss and the number of scored tokens in each window or sample."""

    sums: list[float]
    counts: list[int]

    @classmethod
    def of(cls, losses: Array, units: Array) -> "UnitLosses":
        _, owners, counts = np.unique(units, return_inverse=True, return_counts=True)
        return cls(np.bincount(owners, losses).tolist(), counts.tolist())

    @property
    def loss(self) -> float:
        return math.fsum(self.sums) / sum(self.counts)


@dataclass(frozen=True)
class Score:
    """Sums over some tokens. Scores add up."""

    tokens: int = 0
    loss_sum: float = 0.0
    squared_loss_sum: float = 0.0
    top_choices: int = 0

    @classmethod
    def of(cls, losses: Array, hits: Array) -> "Score":
        return cls(len(losses), float(losses.sum()), float((losses * losses).sum()), int(hits.sum()))

    def __add__(self, other: "Score") -> "Score":
        return Score(
            *(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def loss(self) -> float:
        return self.loss_sum / self.tokens

    @property
    def stderr(self) -> float:
        """The standard error of the mean loss, as llama-perplexity has it: as if tokens were independent."""
        variance = max(0.0, self.squared_loss_sum / self.tokens - self.loss * self.loss)
        return math.sqrt(variance / max(1, self.tokens - 1))

    @property
    def accuracy(self) -> float:
        return self.top_choices / self.tokens

    @property
    def perplexity(self) -> float:
        return perplexity_of(self.loss)

    def progress(self, phase: Phase, done: int, total: int, **more: Any) -> Progress:
        more |= {"loss": self.loss, "stderr": self.stderr, "accuracy": self.accuracy}
        return Progress(phase=phase, done=done, total=total, **more)


def run_batch(body: Body, program: Program, graph: str, batch: Batch) -> None:
    """Runs a graph that contains the body."""
    ids = np.concatenate([batch.tokens, batch.targets])
    if not 0 <= ids.min() <= ids.max() < body.head.weight.shape[0]:  # kernels check no bounds
        raise NbllmError("The data has a token that is not in the model's vocabulary.")
    body.write_inputs(program, batch.input)
    program.run(graph, Extent.covering(batch.length, batch.count, body.rows))


class TokenLosses:
    """A body and its head: the graph from a batch to each target's cross-entropy."""

    #: The name of its graph in a program.
    name = SCORE

    def __init__(self, body: Body, *teacher: Tensor, teaching: Teaching | None = None) -> None:
        """A teacher's states and head replace the cross-entropy with the loss of `teaching`."""
        self.body = body
        self.rows = body.rows
        self.graph = Graph([*body.graph.nodes])
        self.at_head: list[Tensor] = []
        self.losses, self.top = self._add_losses(teacher, teaching)

    def _add_losses(self, teacher: Sequence[Tensor], teaching: Teaching | None) -> tuple[Tensor, Tensor]:
        body = self.body
        inputs = body.blocks.input("targets"), body.blocks.input("count"), *teacher
        losses, top = body.head.losses(self.graph, body.hidden, *inputs, teaching=teaching)
        losses.role = top.role = Role.RESULT
        self.at_head.append(losses)
        return losses, top

    def figures(self, program: Program, batch: Batch) -> Array | None:
        """Gives a row of any other measures for each target of the batch that has just run."""
        return None

    def run(self, program: Program, graph: str, batch: Batch) -> tuple[Array, Array]:
        """Runs a graph that contains this one. Gives each target's loss, and if it was the top choice."""
        run_batch(self.body, program, graph, batch)
        losses, top = (program.read(result)[: batch.count] for result in (self.losses, self.top))
        return losses.astype(np.float64), top == batch.targets[: batch.count]


@dataclass(frozen=True)
class Scored:
    #: The windows that there was time for.
    windows: Windows
    #: For each of their targets: its loss, and whether it was the top choice.
    losses: Array
    hits: Array
    #: The time spent in the model.
    seconds: float
    #: For each target, the row that `on_batch` gave.
    figures: Array
    profile: list[OpProfile] | None = None
    #: The products on the card, or else on the CPU.
    matmul: str = "f32"

    @property
    def score(self) -> Score:
        return Score.of(self.losses, self.hits)

    @property
    def by_unit(self) -> UnitLosses:
        return UnitLosses.of(self.losses, self.windows.units)

    @property
    def figures_by_unit(self) -> list[UnitLosses]:
        return [UnitLosses.of(column, self.windows.units) for column in self.figures.T]


def score_windows(
    token_losses: TokenLosses,
    program: Program,
    windows: Windows,
    phase: Phase,
    on_progress: OnProgress | None = None,
    allowed_seconds: float = math.inf,
    on_batch: Callable[[Program, Batch], Array | None] | None = None,
) -> Scored:
    """The ranks divide the windows, and each gets all the results.

    `on_batch` gives a batch's figures, while the program still holds its results.
    """
    on_batch = on_batch or token_losses.figures
    ranks = cluster.current()
    started = time.perf_counter()
    rows = list[Array]()
    own = windows.dealt(ranks.rank, ranks.size)
    score = Score()
    done = 0
    seconds = 0.0
    batches = own.batches(range(len(own)), token_losses.rows, token_losses.body.sharing_limit)
    for batch, held in itertools.chain(batches, itertools.repeat((None, 0))):
        if batch:
            start = time.perf_counter()
            losses, hits = token_losses.run(program, token_losses.name, batch)
            seconds += time.perf_counter() - start
            score += Score.of(losses, hits)
            done += held
            figures = on_batch(program, batch) if math.isfinite(score.loss_sum) else None
            rows.append(np.column_stack([losses, hits, *([] if figures is None else [figures])]))
        scores, counts, times = zip(*ranks.gather((score, done, seconds)), strict=True)
        total = sum(scores, Score())
        seconds = max(times)
        if not math.isfinite(total.loss_sum):
            raise NotFiniteError("The model's loss is not finite: its weights are damaged or far too large.")
        # The windows before the first that is missing.
        count = min(len(windows), *(each * ranks.size + rank for rank, each in enumerate(counts)))
        if on_progress:
            speed = int(windows.lengths[:count].sum() + count) / seconds
            left = (time.perf_counter() - started) / count * (len(windows) - count)
            on_progress(total.progress(phase, count, len(windows), tokens_per_s=speed, seconds_left=left))
        if count == len(windows) or seconds > allowed_seconds:
            break
    table = _in_order(ranks.gather(rows), windows := windows.first(count))
    return Scored(windows, table[:, 0], table[:, 1] > 0, seconds, table[:, 2:])


def _in_order(rows_by_rank: list[list[Array]], windows: Windows) -> Array:
    table = np.empty((windows.targets.sum(), rows_by_rank[0][0].shape[1]))
    for rank, rows in enumerate(rows_by_rank):
        if len(places := windows.targets_dealt(rank, len(rows_by_rank))):
            table[places] = np.concatenate(rows)[: len(places)]
    return table


def with_room_to_share(
    sizes: list[int], windows: Windows, available: int, settings: BatchSettings
) -> list[int]:
    """Puts a larger micro-batch before `sizes` if a shared prefix would fill most of the first."""
    may_grow = settings.share_prefix and settings.micro_batch_size is None and sizes[0] < available
    if may_grow and 2 * windows.common_prefix > sizes[0] * windows.longest:
        return [min(available, 2 * sizes[0]), *sizes]
    return sizes


class Scoring:
    """The workload of a job that only scores. Each head that is added has a graph of its own."""

    def __init__(self, token_losses: TokenLosses) -> None:
        self.token_losses = token_losses
        body = token_losses.body
        self.body = body
        self.weights = body.weights
        self.graphs = {token_losses.name: token_losses.graph}
        self.on_host: list[Tensor] = []
        self.at_head = [*token_losses.at_head]
        body.hidden.role = Role.RESULT
        self.heads: dict[str, tuple[Tensor, Tensor]] = {}

    def add_head(self, name: str, head: Head) -> None:
        shape = min(HEAD_ROWS, self.body.rows), head.weight.shape[1]
        hidden = Tensor("hidden", shape, role=Role.INPUT)
        self.graphs[name] = Graph()
        logits = head.logits(self.graphs[name], hidden)
        self.heads[name] = hidden, logits
        logits.role = Role.RESULT
        self.at_head.append(logits)


class Predictions:
    """What a model has just made of one batch, for each scored token."""

    def __init__(self, work: Scoring, program: Program, batch: Batch) -> None:
        self._work = work
        self._program = program
        self.targets = batch.targets[: batch.count]
        self.hidden = program.read(work.body.hidden)[: batch.count]

    def log_probabilities(self, head: str = OWN, hidden: Array | None = None) -> Iterator[Array]:
        given, logits = self._work.heads[head]
        hidden = self.hidden if hidden is None else hidden
        for first in range(0, len(hidden), given.shape[0]):
            rows = hidden[first : first + given.shape[0]]
            self._program.write(given, np.pad(rows, [(0, given.shape[0] - len(rows)), (0, 0)]))
            self._program.run(head)
            for row in self._program.read(logits)[: len(rows)]:
                shifted = row - row.max()
                yield shifted - np.log(np.exp(shifted).sum())


class Scorer:
    """One model's pass over some windows. It is planned at once, and holds memory only while it runs."""

    def __init__(
        self,
        new_weights: Callable[[], Weights],
        budget: Budget,
        windows: Windows,
        context: int,
        settings: BatchSettings,
        with_logits: bool = False,
        reference: "Scorer | None" = None,
        losses_of: Callable[[Body], TokenLosses] = TokenLosses,
    ) -> None:
        """A `reference` lends its head, so that its predictions can be had again from its hidden states."""

        def work(size: int) -> Scoring:
            body = Body(new_weights(), size * windows.longest, context, share_prefix=settings.share_prefix)
            scoring = Scoring(losses_of(body))
            if with_logits:
                scoring.add_head(OWN, scoring.body.head)
            if reference:
                theirs = reference.body
                scoring.weights.borrow("output_of_reference.weight", theirs.head.weight, theirs.weights)
                scoring.add_head(REFERENCE, theirs.head)
            return scoring

        self._windows = windows
        own_windows = -(-len(windows) // cluster.current().size)
        sizes = micro_batches(settings, windows.longest, own_windows)
        plan = budget.choose(map(work, with_room_to_share(sizes, windows, own_windows, settings)))
        self._plan = budget.checked(plan, lambda: "Lower -c or -b, or use a smaller quantization.")
        self._budget = budget
        rows = self._plan.work.body.rows
        self._keeps_packed = pays_to_keep_packed(
            rows, int(windows.lengths.sum()) // cluster.current().size // rows
        )
        self._is_profiled = isinstance(settings, RunSettings) and settings.profile
        self.body = plan.work.body

    def run(
        self,
        on_progress: OnProgress | None,
        on_predictions: Callable[[Predictions], Array | None] | None = None,
        phase: Phase = "score",
    ) -> Scored:
        timings = list[Timing]() if self._is_profiled else None
        with self._budget.packing_weights(self._plan, self._keeps_packed) as plan:
            program = start(plan, phase != "score", timings)

        def on_batch(program: Program, batch: Batch) -> Array | None:
            if on_predictions:
                return on_predictions(Predictions(self._plan.work, program, batch))
            return token_losses.figures(program, batch)

        token_losses = self._plan.work.token_losses
        on_progress = cluster.current().cancellable(on_progress)
        scored = score_windows(token_losses, program, self._windows, phase, on_progress, on_batch=on_batch)
        matmul = self._plan.placed.main_backend.precision.scoring
        return replace(scored, profile=profile_of(timings, self._windows), matmul=matmul)
