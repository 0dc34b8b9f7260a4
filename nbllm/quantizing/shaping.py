"""Noise shaping: error feedback whose statistics have the adapter's own low rank.

Plain dithering spreads its noise over all directions of a layer's input, though a few of them hold most of
the input's energy. Those are nearly the directions that the adapter reads. So a short text shows how the
inputs vary with them, and the codes are then chosen to give the right output along them.
"""

import functools
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.dithering import STRETCH, bind_gains
from nbllm.backends.cpu.gemm.micro_kernels import fastest_products
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.inference.loaded import LoadedModel
from nbllm.models.lora import factors_of, pairs_of
from nbllm.progress import OnProgress, Progress
from nbllm.quantizing.algebra import Algebra, zeros
from nbllm.quantizing.calibration import drawn_batches, stock_chats
from nbllm.quantizing.stream import Stage, Stream, Values, body_for, rows_by_expert, stages_of
from nbllm.runtime.precision import Precision

#: The rows that are measured, of the user's data and of the stock chats. More gain next to nothing.
OWN_ROWS = 768
STOCK_ROWS = 768
#: No token counts for more than so many typical ones.
LOUDEST_TOKEN = 256.0
#: For attention's values, the first tokens of the texts count so many times all the others.
FIRST_TOKENS = 8.0
#: Mixtures of real inputs join the adapter's directions, up to so many.
LEAST_DIRECTIONS = 16
#: The squared error along the adapter's directions counts so many times.
EMPHASIS = 3.0
#: Each input gains this share of its own energy and of a typical input's, which makes fewer codes move.
DAMPING = 0.5
#: With a lower threshold, the feedback from each move would set off more of them.
LEAST_THRESHOLD = 0.1
#: What a typical tuning needs of `Steering.reluctance`, and its bounds.
FIRST_RELUCTANCE = 1.25
RELUCTANCES = 0.7, 2.5
#: Past an update of so many steps, a lower threshold keeps no more of it.
LARGEST_DEVIATION = math.sqrt(2 / math.pi / math.e)


class Sketch:
    """What is known of one matrix's inputs x: the sums of x², and of xᵀ·x along a few directions."""

    def __init__(self, right: Array, algebra: Algebra) -> None:
        rank, columns = right.shape
        self._rank = rank
        self._probes = np.concatenate(
            [right, zeros(max(0, LEAST_DIRECTIONS - rank), columns)], dtype=np.float32
        )
        self._algebra = algebra
        self.squares = np.zeros(columns)
        self._moments = zeros(columns, len(self._probes))
        self._overlaps = np.zeros((len(self._probes),) * 2)

    def add(self, x: Array) -> None:
        others = self._probes[self._rank :]
        if len(others) and not others.any():  # mixtures of real inputs lean toward the strongest directions
            mixtures = np.random.default_rng(0).standard_normal((len(others), len(x)), np.float32)
            self._algebra.add_product(others, mixtures, x)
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
type Sketches = Mapping[tuple[str, int], Sketch]


def token_factors(name: str, x: Array, positions: Array) -> Array:
    """Scales each token of a matrix's input by how much its errors matter.

    A few tokens can hold nearly all the energy. A norm follows, so their errors matter no more than others',
    and at their full size the codes would be chosen to suit them alone.
    But most heads rest their attention on a text's first token, so an error in its value reaches every token.
    """
    energies = np.einsum("ij,ij->i", x, x) + 1e-30
    wanted = np.minimum(energies, LOUDEST_TOKEN * np.median(energies))
    if name.endswith(("attn_v.weight", "attn_qkv.weight")):
        is_first = positions == 0
        wanted[is_first] += FIRST_TOKENS * wanted[~is_first].sum() / is_first.sum()
    with np.errstate(invalid="ignore"):  # such a sketch is not used
        return np.asarray(np.sqrt(wanted / energies))[:, None]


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
        for expert, right in enumerate(factors_of(name, pairs_of(name, adapters))[1])
    }

    def measure(stage: Stage, positions: Array, _: int, values: Values) -> None:
        for node in stage.products:
            name = node.inputs[1].name
            for expert, x in enumerate(rows_by_expert(node, values)):
                if len(x) and (sketch := sketches.get((name, expert))):
                    sketch.add(x * token_factors(name, x, positions))

    stages = stages_of(body)
    started = time.monotonic()
    for done, batch in enumerate(batches, 1):
        stream = Stream(body, [batch], cpu)
        for stage in stages:
            stream.advance(stage, {}, functools.partial(measure, stage, batch.positions[: batch.length]))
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
    #: Scales every threshold. Trials correct it.
    reluctance: float = FIRST_RELUCTANCE

    @property
    def is_shaped(self) -> bool:
        return len(self.gains) > len(self.goals)

    def _squared_updates(self, left: Array) -> Array:
        along_itself = np.einsum("ir,rs->is", left, self.goals[:, -left.shape[1] :])
        return np.asarray(np.sum(left * along_itself, axis=1, dtype=np.float64))

    def states_and_thresholds(self, left: Array, steps: Array) -> tuple[Array, Array]:
        """Starts rows whose typical steps are given. A code moves past its threshold, as a share of a step.

        At a half, a row with a small update would not move at all. If the wanted changes are normal with a
        deviation of σ steps, those past θ keep 2·φ(θ/σ)/σ of the update. This solves that for all of it.
        """
        sizes = np.sqrt(np.abs(self._squared_updates(left)) / len(self.order))
        deviations = np.clip(sizes / np.maximum(steps, 1e-30), 1e-6, LARGEST_DEVIATION)
        thresholds = self.reluctance * deviations * np.sqrt(np.log(2 / np.pi / deviations**2))
        # Where a threshold must be raised, the row's own update is scaled with it, and its feedback is not.
        extra = [left * np.maximum(0, LEAST_THRESHOLD / thresholds[:, None] - 1)] if self.is_shaped else []
        states = np.concatenate(
            [*extra, left, -np.einsum("ir,rk->ik", left, self.goals)], 1, dtype=np.float32
        )
        return states, np.clip(thresholds, LEAST_THRESHOLD, 0.5).astype(np.float32)

    def agreement(self, left: Array, states: Array) -> tuple[float, float]:
        """Gives the sums of update · change and of update²."""
        updates = float(self._squared_updates(left).sum())
        return float(np.sum(left * states[:, -left.shape[1] :], dtype=np.float64)) + updates, updates

    def corrected(self, left: Array, states: Array) -> "Steering":
        """Moves the thresholds toward those that keep the whole update, given a trial on these rows."""
        reached, goal = self.agreement(left, states)
        kept = float(np.clip(reached / goal, 0.1, 10)) if goal > 0 else 1.0
        return replace(self, reluctance=float(np.clip(self.reluctance * kept**0.4, *RELUCTANCES)))


def steering_for(right: Array, sketch: Sketch | None, cpu: CpuBackend) -> Steering:
    """`right` is the update's factor on the side of the inputs. Without a sketch, the codes are dithered."""
    rank, columns = right.shape
    padding = (0, 0), (0, -columns % STRETCH)
    if sketch is None:
        gains = np.pad(right, padding)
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
    gains = zeros(rank + count, columns + -columns % STRETCH)
    nearby = zeros(columns, STRETCH)
    root = np.eye(count + 1, count, dtype=np.float32)
    cpu.run([bind_gains(gains, nearby, root, zeros(count + 1, rank), inputs, directions, own)])
    followed = np.concatenate([directions, inputs], axis=1)
    gains = np.concatenate([np.pad(inputs.T, padding), gains])
    return Steering(order, gains, nearby, followed, np.einsum("jr,jk->rk", inputs, followed))
