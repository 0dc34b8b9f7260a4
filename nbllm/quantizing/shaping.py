"""Noise shaping: error feedback whose statistics have the adapter's own low rank.

Plain dithering spreads its noise over all directions of a layer's input, though a few of them hold most of
the input's energy. Those are nearly the directions that the adapter reads. So a short text shows how the
inputs vary with them, and the codes are then chosen to give the right output along them.
"""

import functools
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.dithering import STRETCH, plan_gains
from nbllm.backends.cpu.gemm.micro_kernels import fastest_products
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.inference.loaded import LoadedModel
from nbllm.models.lora import factors_of
from nbllm.progress import OnProgress, Progress
from nbllm.quantizing.algebra import Algebra, zeros
from nbllm.quantizing.calibration import drawn_batches, stock_chats
from nbllm.quantizing.stream import Stage, Stream, Values, body_for, rows_by_expert, stages_of
from nbllm.runtime.precision import Precision

#: The rows that are measured, of the user's data and of the stock chats. More gain next to nothing.
OWN_ROWS = 384
STOCK_ROWS = 768
#: Random directions join the adapter's, up to so many.
LEAST_DIRECTIONS = 16
#: The squared error along the adapter's directions counts so many times.
EMPHASIS = 3.0
#: Each input gains this share of its own energy and of a typical input's, which makes fewer codes move.
DAMPING = 0.2
#: The factors of `Steering` that a typical tuning needs.
FIRST_FACTORS = 2.2, 1.15


class Sketch:
    """What is known of one matrix's inputs x: the sums of x², and of xᵀ·x along a few directions."""

    def __init__(self, right: Array, algebra: Algebra) -> None:
        rank, columns = right.shape
        others = np.random.default_rng(0).standard_normal((max(0, LEAST_DIRECTIONS - rank), columns))
        self._probes = np.concatenate([right, others], dtype=np.float32)
        self._algebra = algebra
        self.squares = np.zeros(columns)
        self._moments = zeros(columns, len(self._probes))
        self._overlaps = np.zeros((len(self._probes),) * 2)

    def add(self, x: Array) -> None:
        probed = zeros(len(x), len(self._probes))
        self._algebra.add_product(probed, x, self._probes, transpose_b=True)
        self._algebra.add_product(self._moments, x.T, probed)
        self._overlaps += np.einsum("ij,ik->jk", probed, probed, dtype=np.float64)
        self.squares += np.einsum("ij,ij->j", x, x)

    @property
    def is_usable(self) -> bool:
        return bool(np.isfinite(self._overlaps).all() and 0 < self.squares.sum() < np.inf)

    def directions(self) -> Array:
        """Gives U, where U·Uᵀ is the part of xᵀ·x that the probes explain (Nyström's approximation).

        Its first columns belong to the adapter's own directions.
        """
        diagonal = self._overlaps.diagonal()
        ridge = np.diag(1e-5 * diagonal + (diagonal == 0))  # probes may repeat, or outnumber the tokens
        return np.asarray(self._moments @ np.linalg.inv(np.linalg.cholesky(self._overlaps + ridge)).T)


#: By the tensor's name and the expert.
Sketches: TypeAlias = Mapping[tuple[str, int], Sketch]


def sketch_inputs(
    tuned: LoadedModel, own: Windows | None, seed: int, on_progress: OnProgress | None
) -> Sketches:
    """Measures the inputs of the adapted matrices, on some of the user's `own` data and the stock chats."""
    stock = None
    with suppress(NbllmError):  # a merge without data must not fail for its tokenizer or its template
        stock = stock_chats(tuned.served, tuned.tokenizer)
    texts = [(windows, rows) for windows, rows in [(own, OWN_ROWS), (stock, STOCK_ROWS)] if windows]
    body = body_for(tuned.file, max((windows.longest for windows, _ in texts), default=1), tuned.tuning)
    batches = [batch for windows, rows in texts for batch in drawn_batches(windows, body, None, seed, rows)]
    cpu = CpuBackend(tuned.settings.threads, Precision(scoring=fastest_products(quantized=True)))
    algebra = Algebra(cpu)
    adapters = tuned.tuning.adapters
    sketches = {
        (name, expert): Sketch(right, algebra)
        for name in {name for adapter in adapters for name in adapter.pairs} & body.weights.keys()
        for expert, right in enumerate(factors_of(name, adapters)[1])
    }

    def measure(stage: Stage, _: int, values: Values) -> None:
        for node in stage.products:
            for expert, x in enumerate(rows_by_expert(node, values)):
                if len(x) and (sketch := sketches.get((node.inputs[1].name, expert))):
                    sketch.add(x)

    stages = stages_of(body)
    started = time.monotonic()
    for done, batch in enumerate(batches, 1):
        stream = Stream(body, [batch], cpu)
        for stage in stages:
            stream.advance(stage, {}, functools.partial(measure, stage))
        if on_progress:
            left = (time.monotonic() - started) / done * (len(batches) - done)
            on_progress(Progress(phase="inputs", done=done, total=len(batches), seconds_left=left))
    return {key: sketch for key, sketch in sketches.items() if sketch.is_usable}


@dataclass(frozen=True)
class Steering:
    """How one matrix's codes are chosen. `move_codes` describes the first four fields."""

    order: Array
    gains: Array
    nearby: Array
    directions: Array
    #: What each rank of the update adds along each direction.
    goals: Array
    #: Moving a code costs so much that the best choice falls short of the update. So it aims higher, for
    #: each weight by itself and along the directions.
    weight_factor: float = 1.0
    goal_factor: float = 1.0

    @property
    def is_shaped(self) -> bool:
        return len(self.gains) > len(self.goals)

    def first_states(self, left: Array) -> Array:
        goals = np.einsum("ir,rk->ik", left, self.goals)
        return np.concatenate([self.weight_factor * left, -self.goal_factor * goals], 1, dtype=np.float32)

    def agreement(self, left: Array, states: Array) -> tuple[Array, Array]:
        """Gives the sums of update · change and of update², by weight and then along the directions."""
        rank = left.shape[1]
        goals = np.einsum("ir,rk->ik", left, self.goals)
        reached = states[:, rank:] + self.goal_factor * goals
        by_weight = [np.sum(left * x[:, -rank:], dtype=np.float64) for x in (reached, goals)]
        along = [np.sum((goals * x)[:, :-rank], dtype=np.float64) for x in (reached, goals)]
        return np.array(by_weight), np.array(along)

    def corrected(self, left: Array, states: Array) -> "Steering":
        """Moves the factors toward those that keep the whole update, given a trial on these rows."""
        by_weight, along = (
            float(np.clip(reached / goal, 0.1, 10)) if goal > 0 else 1.0
            for reached, goal in self.agreement(left, states)
        )
        # The goal's factor raises both shares alike. The other acts steeply when few codes move.
        steepness = min(3, max(1, 0.7 * self.weight_factor))
        weight_factor = self.weight_factor * min(2, (along / by_weight) ** (1 / steepness))
        return replace(
            self, weight_factor=weight_factor, goal_factor=self.goal_factor / max(0.5, along) ** 0.8
        )


def steering_for(right: Array, sketch: Sketch | None, cpu: CpuBackend) -> Steering:
    """`right` is the update's factor on the side of the inputs. Without a sketch, the codes are dithered."""
    rank, columns = right.shape
    padded = -(-columns // STRETCH) * STRETCH
    if sketch is None:
        gains = np.pad(right, [(0, 0), (0, padded - columns)])
        goals = np.einsum("rj,sj->rs", right, right)
        return Steering(np.arange(columns, dtype=np.int32), gains, zeros(1, 1), right.T.copy(), goals)
    # The largest inputs go first, while the most columns are left to make up for them.
    order = np.argsort(-sketch.squares, kind="stable").astype(np.int32)
    squares = sketch.squares[order] / sketch.squares.mean()
    directions = (sketch.directions()[order] / np.sqrt(sketch.squares.mean())).astype(np.float32)
    unexplained = np.maximum(0, squares - np.square(directions).sum(axis=1))
    own = (unexplained + DAMPING * (squares + max(np.median(squares), 1e-6))).astype(np.float32)
    directions[:, :rank] *= EMPHASIS**0.5
    inputs = right.T[order]
    count = directions.shape[1]
    gains = zeros(rank + count, padded)
    nearby = zeros(columns, STRETCH)
    root = np.eye(count + 1, count, dtype=np.float32)
    cpu.run([plan_gains.bind(gains, nearby, root, zeros(count + 1, rank), inputs, directions, own)])
    followed = np.concatenate([directions, inputs], axis=1)
    return Steering(order, gains, nearby, followed, np.einsum("jr,jk->rk", inputs, followed), *FIRST_FACTORS)
