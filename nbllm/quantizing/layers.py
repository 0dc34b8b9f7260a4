"""Rounds a model's matrices in the order in which they run.

The data goes through the exact model and through the rounded one side by side. Each matrix is rounded for the
inputs that it will really get, and aims at the exact model's outputs, so it makes up for earlier errors too.
"""

import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.gemm.micro_kernels import fastest_products
from nbllm.backends.cpu.quantizing import PANEL_ROWS
from nbllm.dtypes import Array, DType, byte_size, to_float32
from nbllm.errors import NbllmError
from nbllm.formats.grid import LAYOUTS, rounded_to_nearest
from nbllm.formats.imatrix import Importance
from nbllm.formats.model_file import ModelFile, block_of
from nbllm.formats.stored_tensor import StoredTensor, fits_a_block
from nbllm.graph.experts import ExpertLinear
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Role
from nbllm.models.body import Body
from nbllm.progress import OnProgress, Progress
from nbllm.quantizing.algebra import Algebra
from nbllm.quantizing.moments import Moments
from nbllm.quantizing.rounding import Rounder
from nbllm.quantizing.stream import Stage, Stream, Values, rows_by_expert, stages_of, value_of
from nbllm.text.batches import Batch

log = logging.getLogger(__name__)

#: The panels of a matrix that each thread gets at a time, which bounds the memory for a large one.
PANELS_AT_A_TIME = 8


@dataclass(frozen=True)
class Task:
    exact: ModelFile
    #: The same model with each tensor in its new type, rounded to the nearest.
    plain: ModelFile
    imatrix: Mapping[str, Importance] | None = None

    @property
    def changed(self) -> list[str]:
        """The tensors whose type changes."""
        return [name for name, x in self.plain.tensors.items() if x is not self.exact.tensors[name]]

    def needs_rounding(self, name: str) -> bool:
        dtype = self.plain.tensors[name].dtype
        return dtype in LAYOUTS and dtype is not self.exact.tensors[name].dtype

    def prior(self, name: str, expert: int) -> Array | None:
        return self.imatrix[name].mean_squares(expert) if self.imatrix and name in self.imatrix else None


def require_storable(name: str, values: Array) -> None:
    if not fits_a_block(values):
        raise NbllmError(f"{name} holds a value that is not finite, or too large for a block's scale.")


class Quantizer:
    def __init__(self, task: Task, cpu: CpuBackend) -> None:
        self._task = task
        self._cpu = cpu
        self._algebra = Algebra(cpu, fastest_products(quantized=True))
        self.rounded = {name: task.plain.tensors[name] for name in task.changed}
        #: Of the exact model's inputs.
        self.importance: dict[str, Importance] = {}
        self._own_batches = 0

    def without_data(self) -> None:
        """Rounds to the nearest, on scales that suit the task's importance matrix."""
        known = self._task.imatrix or {}
        names = list(filter(self._task.needs_rounding, self.rounded))
        if lacking := [name for name in names if name not in known and block_of(name) is not None]:
            log.warning(
                "The importance matrix has no entry for %d of the blocks' matrices (first: %s), "
                "so those are rounded plainly.",
                len(lacking),
                lacking[0],
            )
        for name in filter(known.__contains__, names):
            self._round([name], lambda _: None)

    def with_data(
        self, body: Body, own: Sequence[Batch], general: Sequence[Batch], on_progress: OnProgress | None
    ) -> None:
        """`body` is the exact model's. Only the user's `own` batches count in `importance`."""
        batches = [*own, *general]
        self._own_batches = len(own)
        stages = stages_of(body)
        started = time.monotonic()
        exact = Stream(body, batches, self._cpu)
        rounded = Stream(body, batches, self._cpu)
        head = body.head.weight.name
        for done, stage in enumerate(stages, 1):
            self._round_stage(stage, exact, rounded)
            # A tied head is rounded last, so until then it is the embedding as it was.
            rounded.advance(stage, {name: x for name, x in self.rounded.items() if name != head})
            if on_progress:
                left = (time.monotonic() - started) / done * (len(stages) - done)
                on_progress(Progress(phase="round", done=done, total=len(stages), seconds_left=left))
        if self._task.needs_rounding(head):
            hidden = [values[body.hidden] for values in rounded.values]
            self._round([head], lambda _: self._moments_of(hidden))

    def _moments_of(self, inputs: Sequence[Array]) -> Moments:
        moments = Moments(self._algebra, inputs[0].shape[1], {})
        for batch, x in enumerate(filter(len, inputs)):
            moments.add(batch, x, {})
        return moments

    def _round_stage(self, stage: Stage, exact: Stream, rounded: Stream) -> None:
        nodes = {x.inputs[1].name: x for x in stage.products if self._task.needs_rounding(x.inputs[1].name)}
        first = next(iter(nodes.values()), None)
        if first is None or isinstance(first.op, ExpertLinear):
            # The two models may send a token to different experts, so an expert has no outputs to aim at.
            exact.advance(stage, {}, functools.partial(self._note_importance, stage))
            if first:
                by_expert = list(zip(*(rows_by_expert(first, x) for x in rounded.values), strict=True))
                self._round(list(nodes), lambda expert: self._moments_of(by_expert[expert]))
            return
        rows = {name: node.inputs[1].shape[0] for name, node in nodes.items()}
        moments = Moments(self._algebra, first.inputs[0].shape[1], rows)

        def measure(batch: int, values: Values) -> None:
            self._note_importance(stage, batch, values)
            own = rounded.values[batch]
            lacking = {name: self._lacking(node, values, own) for name, node in nodes.items()}
            moments.add(batch, value_of(first.inputs[0], own), lacking)

        exact.advance(stage, {}, measure)
        self._round(list(nodes), lambda _: moments)

    def _lacking(self, node: Node, exact: Values, rounded: Values) -> Array:
        """Gives the error that earlier layers cause in a product's output.

        The inputs are subtracted first, so the product may be rough.
        """
        x, weight, *addends = node.inputs
        drift = value_of(x, exact) - value_of(x, rounded)
        lacking = self._algebra.rough_linear(drift, value_of(weight, exact), weight.dtype)
        for addend in addends:
            if addend.role is not Role.WEIGHT:  # the residual, as a bias is the same in both
                lacking += value_of(addend, exact) - value_of(addend, rounded)
        return lacking

    def _note_importance(self, stage: Stage, batch: int, values: Values) -> None:
        if stage.products and batch < self._own_batches:
            inputs = list(rows_by_expert(stage.products[0], values))
            sums = np.stack([np.einsum("ij,ij->j", x, x) for x in inputs])
            counts = np.array(list(map(len, inputs)), np.float32)
            for name in (node.inputs[1].name for node in stage.products):
                earlier = self.importance.get(name, Importance(0 * sums, 0 * counts))
                self.importance[name] = Importance(earlier.sums + sums, earlier.counts + counts)

    def _round(self, names: Sequence[str], moments_of: Callable[[int], Moments | None]) -> None:
        """The matrices read the same input. One that is no mixture counts as a single expert."""
        matrices = [_Matrix(self._task, name, self._cpu) for name in names]
        for expert in range(matrices[0].experts):
            moments = moments_of(expert)
            prior = self._task.prior(names[0], expert)
            rounder = None
            if moments and moments.tokens:
                rounder = Rounder(moments.damped(prior), self._algebra)
            for matrix in matrices:
                for rows in matrix.row_ranges(expert):
                    if moments and rounder:
                        matrix.round_with_feedback(rows, rounder, moments)
                    else:
                        matrix.round_to_nearest(rows, prior)
        self.rounded |= {matrix.name: matrix.result() for matrix in matrices}


class _Matrix:
    """One tensor as it is being rounded, a range of rows at a time."""

    def __init__(self, task: Task, name: str, cpu: CpuBackend) -> None:
        self.name = name
        self._cpu = cpu
        self._exact = task.exact.tensors[name]
        if self._exact.companions:  # its bytes alone do not give its values
            self._exact = self._exact.as_type(DType.F32)
        *_, self._height, self._columns = shape = self._exact.shape
        self.experts = shape[0] if len(shape) == 3 else 1
        self._dtype = task.plain.tensors[name].dtype
        flat = self.experts * self._height, self._columns
        self._source = self._exact.reshaped(flat).load()
        self._blocks = np.empty((flat[0], byte_size(flat[1:], self._dtype)), np.uint8)

    def row_ranges(self, expert: int) -> Iterator[slice]:
        first = expert * self._height
        step = PANELS_AT_A_TIME * self._cpu.workers * PANEL_ROWS
        stop = first + self._height
        return (slice(start, min(start + step, stop)) for start in range(first, stop, step))

    @np.errstate(all="ignore")  # a group of zeros has no scale to divide by
    def round_to_nearest(self, rows: slice, importance: Array | None) -> None:
        values = to_float32(self._source[rows], self._exact.dtype)
        if importance is not None:  # as in llama.cpp, large weights matter more
            squares = np.square(values)
            importance = (
                importance / importance.mean() * np.sqrt(squares + squares.mean(axis=1, keepdims=True))
            )
        self._blocks[rows] = rounded_to_nearest(values, self._dtype, importance, self._cpu)

    @np.errstate(all="ignore")
    def round_with_feedback(self, rows: slice, rounder: Rounder, moments: Moments) -> None:
        values = to_float32(self._source[rows], self._exact.dtype)
        if self.name in moments.missed:
            values = values + rounder.correction(*moments.missed[self.name][:, rows])
        require_storable(self.name, values)
        grid, levels = rounder.round(values, self._dtype)
        self._blocks[rows] = grid.packed(levels)

    def result(self) -> StoredTensor:
        blocks = self._blocks.reshape(*self._exact.shape[:-1], -1)
        return StoredTensor(self._exact.shape, self._dtype, lambda: blocks)
