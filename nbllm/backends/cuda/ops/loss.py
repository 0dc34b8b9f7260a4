"""The output projection and the loss, over one chunk of rows at a time.

Every chunk is launched. The kernels read the count of scored rows on the card and skip the rest. A block
takes one row of logits at a time, and writes their gradient in their place.

For the cross-entropy, logits are float32, or in a training step float16, which has three more bits than bf16.
Their gradient is then bf16, which has the range for it. The divergence from a teacher is always in float32.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numpy import float32, uint16

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import ANY, CHUNKED, load_value, row_address
from nbllm.backends.cuda.arguments import Matrix, OutMatrix, int32
from nbllm.backends.cuda.compiler import THREADS, device, hardware, implements, kernel, namespace
from nbllm.backends.cuda.driver.card import WARP
from nbllm.backends.cuda.driver.memory import CardArray, Workspace, takes_workspace, with_padding
from nbllm.backends.cuda.gemm.choice import multiply
from nbllm.backends.cuda.gemm.decoding import as_bf16
from nbllm.backends.cuda.gemm.product import Product
from nbllm.backends.cuda.ops.activation import soft_cap
from nbllm.backends.cuda.reductions import (
    INFINITY,
    LN_2,
    LOG2_E,
    LOWEST,
    ONE,
    WARPS,
    ZERO,
    barrier,
    block_max,
    block_sum,
)
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import widen_f16
from nbllm.backends.signatures import Floats, In, Ints, Out, OutFloats, OutInts
from nbllm.dtypes import DType
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

#: The pieces of a row that a thread loads before it uses the first.
AHEAD = 4
_F16_MINUS_INFINITY = 0xFC00


@device
def _fetch_halves(logits: Matrix, row: int, column: int) -> Any:
    return ptx.load_words(row_address(logits, row) + 2 * column)


@device
def _as_they_are(values: Any) -> Any:
    return values


def _make_passes(access: Any, threads: int, is_capped: bool) -> Any:
    width = access.WIDTH
    fetch, widen = (_fetch_halves, widen_f16) if access is CHUNKED else (access.load, _as_they_are)

    @device
    def capped(logit: Any, cap: float) -> Any:
        return soft_cap(logit, cap) if is_capped else logit

    @device
    def fetch_ahead(logits: Matrix, t: int, first: int, pieces: int) -> Any:
        last = int32(pieces - 1)
        return (
            fetch(logits, t, width * min(int32(first), last)),
            fetch(logits, t, width * min(int32(first + threads), last)),
            fetch(logits, t, width * min(int32(first + 2 * threads), last)),
            fetch(logits, t, width * min(int32(first + 3 * threads), last)),
        )

    @device
    def add_piece(state: Any, fetched: Any, piece: int, pieces: int, cap: float) -> Any:
        top, total, best = state
        if int32(piece) < pieces:
            values = widen(fetched)
            before = top
            for value in values:
                top = ptx.maximum(top, value)
            best = int32(piece) if top > before else best
            shift = -capped(top, cap) * LOG2_E
            total *= ptx.exp2((capped(before, cap) - capped(top, cap)) * LOG2_E)
            for value in values:
                total += ptx.exp2(hardware.fma(capped(value, cap), LOG2_E, shift))
        return top, total, best

    @device
    def softmax(logits: Matrix, t: int, thread: int, cap: float, slots: OutFloats) -> Any:
        """A row's largest capped logit, the sum of exp(logit − that), and the first place of the largest."""
        pieces = int32((logits.columns + width - 1) // width)
        state = LOWEST, ZERO, int32(0)
        first = int32(thread)
        while first < pieces:
            fetched = fetch_ahead(logits, t, first, pieces)
            state = add_piece(state, fetched[0], first, pieces, cap)
            state = add_piece(state, fetched[1], first + threads, pieces, cap)
            state = add_piece(state, fetched[2], first + 2 * threads, pieces, cap)
            state = add_piece(state, fetched[3], first + 3 * threads, pieces, cap)
            first = int32(first + AHEAD * threads)
        top, total, best = state
        highest = block_max(top, slots)
        place = int32(logits.columns)
        if top == highest:
            values = widen(fetch(logits, t, width * best))
            for j in range(width - 1, -1, -1):
                place = int32(width * best + j) if values[j] == top else place
        peak = capped(highest, cap)
        total = block_sum(total * ptx.exp2((capped(top, cap) - peak) * LOG2_E), slots)
        return peak, total, int32(-block_max(-float32(place), slots))

    @device
    def write_piece(gradient: OutMatrix, t: int, fetched: Any, piece: int, pieces: int, terms: Any) -> None:
        target, dloss, shift, factor, cap = terms
        values = widen(fetched)
        results = cuda.local.array(width, float32)
        bend = ptx.reciprocal(cap * cap) if is_capped and cap > ZERO else ZERO
        for j in range(width):
            logit = capped(values[j], cap)
            hit = dloss if int32(target - width * piece) == int32(j) else ZERO
            results[j] = ptx.exp2(hardware.fma(logit, LOG2_E, shift)) * factor - hit
            if is_capped:
                results[j] *= ONE - logit * bend * logit
        if int32(piece) < pieces:
            access.store(gradient, t, width * int32(piece), results)

    @device
    def write_gradient(
        gradient: OutMatrix,
        logits: Matrix,
        t: int,
        thread: int,
        target: int,
        dloss: Any,
        softened: Any,
        cap: float,
    ) -> None:
        """Writes a row's gradient. `softened` is the peak, and dloss over the softmax's sum.

        It runs backwards, so it begins with what the L2 cache is most likely to hold still.
        """
        pieces = int32((logits.columns + width - 1) // width)
        terms = int32(target), dloss, -softened[0] * LOG2_E, softened[1], cap
        first = int32(thread + ((pieces - 1) & -(AHEAD * threads)))
        while first >= 0:
            fetched = fetch_ahead(logits, t, first, pieces)
            write_piece(gradient, t, fetched[0], first, pieces, terms)
            write_piece(gradient, t, fetched[1], first + threads, pieces, terms)
            write_piece(gradient, t, fetched[2], first + 2 * threads, pieces, terms)
            write_piece(gradient, t, fetched[3], first + 3 * threads, pieces, terms)
            first = int32(first - AHEAD * threads)

    @device
    def clear_row(gradient: OutMatrix, t: int, thread: int) -> None:
        """Zeroes a row that is not scored, which the products on tensor cores may read all the same."""
        zeros = ZERO, ZERO, ZERO, ZERO, ZERO, ZERO, ZERO, ZERO
        for column in range(width * thread, gradient.columns, width * threads):
            access.store(gradient, t, column, zeros)

    return namespace(softmax=softmax, write_gradient=write_gradient, clear_row=clear_row)


def _make_kernel(access: Any, threads: int, is_capped: bool) -> kernel:
    passes = _make_passes(access, threads, is_capped)
    width = access.WIDTH
    warps = threads // WARP

    def cross_entropy(
        losses: OutFloats,
        top: OutInts,
        logits: OutMatrix,
        gradient: OutMatrix,
        targets: Ints,
        dlosses: Floats,
        count: Ints,
        skipped: int,
        cap: float,
        softmaxes: Out,
    ) -> None:
        """Computes each row's loss and top choice.

        Any `gradient` is the logits' own memory, as another type.
        """
        slots = cuda.shared.array(warps, float32)
        thread = cuda.threadIdx.x
        for t in range(cuda.blockIdx.x, logits.rows, cuda.gridDim.x):
            if skipped + t >= count[0]:
                losses[t] = ZERO
                top[t] = 0
                passes.clear_row(gradient, t, thread)
                continue
            if logits.columns % width:  # what fills the last chunk must have no probability
                if thread < -logits.columns % width:
                    padding = row_address(logits, t) + 2 * (logits.columns + thread)
                    hardware.at_address(padding, 1, uint16)[0] = _F16_MINUS_INFINITY
                barrier()
            target_logit = soft_cap(load_value(logits, t, targets[t]), cap)
            peak, total, place = passes.softmax(logits, t, thread, cap, slots)
            if thread == 0:
                losses[t] = LN_2 * ptx.log2(total) + (peak - target_logit)
                top[t] = place
            if gradient.rows:
                softened = peak, dlosses[t] * ptx.reciprocal(total)
                if thread == 0 and len(softmaxes):
                    softmaxes[t, 0], softmaxes[t, 1] = softened
                passes.write_gradient(gradient, logits, t, thread, targets[t], dlosses[t], softened, cap)

    variant = ""
    if access is CHUNKED:
        variant = "_f16_capped" if is_capped else "_f16"
    return kernel(cross_entropy, threads, 1 if access is CHUNKED else 4, variant, access.OLDEST)


FOR_FLOAT32 = _make_kernel(ANY, THREADS, is_capped=True)
#: The kernels by whether there is a cap. They are fastest with one large block on each multiprocessor.
FOR_FLOAT16 = {is_capped: _make_kernel(CHUNKED, 1024, is_capped) for is_capped in (False, True)}
float32_passes = _make_passes(ANY, THREADS, is_capped=True)


@kernel
def band_gradient(
    logits: OutMatrix,
    targets: Ints,
    dlosses: Floats,
    softmaxes: In,
    count: Ints,
    skipped: int,
    first: int,
    cap: float,
) -> None:
    """Replaces the logits of the tokens from `first` on by their gradient."""
    thread = cuda.threadIdx.x
    for t in range(cuda.blockIdx.x, logits.rows, cuda.gridDim.x):
        if skipped + t < count[0]:
            softened = softmaxes[t, 0], softmaxes[t, 1]
            float32_passes.write_gradient(
                logits, logits, t, thread, targets[t] - first, dlosses[t], softened, cap
            )
        else:
            float32_passes.clear_row(logits, t, thread)


@device
def _peak(logits: Out, t: int, thread: int, slots: OutFloats) -> tuple[Any, Any]:
    """The largest logit of a row, and the first place that has it."""
    own_peak = -INFINITY
    place = logits.shape[1]
    for j in range(thread, logits.shape[1], THREADS):
        if logits[t, j] > own_peak:
            own_peak = logits[t, j]
            place = j
    peak = block_max(own_peak, slots)
    return peak, -block_max(-float32(place if own_peak == peak else logits.shape[1]), slots)


def divergence(
    losses: OutFloats,
    top: OutInts,
    logits: Out,
    targets: Ints,
    dlosses: Floats,
    count: Ints,
    skipped: int,
    cap: float,
    backward: bool,
    teacher: Out,
    temperature: float,
    weight: float,
    teacher_cap: float,
) -> None:
    """Computes the loss of `ops.Teaching`, in the manner of `cross_entropy`.

    The teacher's logits may have fewer columns.
    """
    slots = cuda.shared.array(WARPS, float32)
    thread = cuda.threadIdx.x
    vocabulary = logits.shape[1]
    sharpness = ONE / temperature
    for t in range(cuda.blockIdx.x, len(logits), cuda.gridDim.x):
        if skipped + t >= count[0]:
            losses[t] = ZERO
            top[t] = 0
            for j in range(thread, vocabulary if backward else 0, THREADS):
                logits[t, j] = ZERO
            continue
        target_logit = soft_cap(logits[t, targets[t]], cap)
        peak, first_peak = _peak(logits, t, thread, slots)
        peak = soft_cap(peak, cap)
        teacher_peak = soft_cap(_peak(teacher, t, thread, slots)[0], teacher_cap)
        total = soft_total = teacher_total = difference = ZERO
        for j in range(thread, vocabulary, THREADS):
            ours = soft_cap(logits[t, j], cap) - peak
            total += math.exp(ours)
            soft_total += math.exp(ours * sharpness)
            if j < teacher.shape[1]:
                theirs = soft_cap(teacher[t, j], teacher_cap) - teacher_peak
                teacher[t, j] = share = math.exp(theirs * sharpness)
                teacher_total += share
                difference += share * (theirs - ours) * sharpness
        total = block_sum(total, slots)
        soft_total = block_sum(soft_total, slots)
        teacher_total = block_sum(teacher_total, slots)
        difference = block_sum(difference, slots)
        if thread == 0:
            kl = difference / teacher_total + math.log(soft_total / teacher_total)
            losses[t] = weight * kl + (ONE - weight) * (math.log(total) + (peak - target_logit))
            top[t] = first_peak
        if backward:
            soft = dlosses[t] * weight * sharpness
            hard = dlosses[t] * (ONE - weight)
            target = targets[t]
            bend = ONE / (cap * cap) if cap > ZERO else ZERO
            for j in range(thread, vocabulary, THREADS):
                logit = soft_cap(logits[t, j], cap)
                wanted = teacher[t, j] / teacher_total if j < teacher.shape[1] else ZERO
                gradient = soft * (math.exp((logit - peak) * sharpness) / soft_total - wanted)
                gradient += hard * (math.exp(logit - peak) / total - (ONE if j == target else ZERO))
                logits[t, j] = gradient * (ONE - logit * bend * logit)


DIVERGENCE = kernel(divergence, blocks=3)


#: Enough rows to repay reading the whole output matrix. A larger batch has room for more.
CHUNK_ROWS = 512
MOST_CHUNK_ROWS = 2048


def _chunks(x: CardArray, dtype: DType) -> Iterator[slice]:
    """Divides the rows of x into chunks, whose size depends on the type of the logits."""
    size = max(CHUNK_ROWS, min(MOST_CHUNK_ROWS, x.rows // 1024 * 256)) if dtype is DType.F16 else CHUNK_ROWS
    return (slice(start, min(start + size, x.rows)) for start in range(0, x.rows, size))


def _for_all_chunks(work: Workspace, head: CardArray) -> CardArray:
    return as_bf16(work, head) if work.products == "bf16" else head


def _logits(
    work: Workspace, x: CardArray, head: CardArray, dtype: DType, count: CardArray, rows: slice
) -> CardArray:
    logits = work.take(x[rows].rows, head.rows, dtype)
    # The tensor cores write whole chunks, and need no rows of the head for the padding.
    written = with_padding(logits) if work.products == "bf16" and x.dtype is DType.BF16 else logits
    multiply(work, Product(written, x[rows], head, transpose_b=True, live=count, skipped=rows.start))
    return logits


def _states(node: Node) -> list[int]:
    """The positions of x and of any dx."""
    return [len(node.outputs), *([2] if len(node.outputs) > 2 else [])]


def _logits_type(node: Node[ops.OutputLoss], x: CardArray, vocabulary: int) -> DType:
    """Chooses float16 logits for a plain training step in bf16.

    Scores, a teacher's divergence and a gradient that comes in bands have float32 logits.
    """
    only_trains = len(node.outputs) > 2 and not node.op.teaching
    is_banded = isinstance(node.op, ops.OutputLossBackwardDeferred)
    caps_padding = node.op.cap and vocabulary % 8  # which would give it a probability
    return (
        DType.F16 if only_trains and x.dtype is DType.BF16 and not (is_banded or caps_padding) else DType.F32
    )


@implements(ops.OutputLoss, takes_workspace, weight=(1, 5), narrow=_states)
@implements(ops.OutputLossBackward, takes_workspace, weight=(1, 5), narrow=_states)
@implements(ops.OutputLossBackwardInput, takes_workspace, weight=(1, 5), narrow=_states)
@implements(ops.OutputLossBackwardDeferred, takes_workspace, weight=1, narrow=_states)
def _output_loss(node: Node[ops.OutputLoss], *arrays: CardArray, work: Workspace) -> Launch:
    losses, top, *gradients = arrays[: len(node.outputs)]
    x, head, targets, count, *rest = arrays[len(node.outputs) :]
    op = node.op
    dlosses = rest[-1] if gradients else losses
    softmaxes = gradients.pop() if isinstance(op, ops.OutputLossBackwardDeferred) else losses.as_matrix()[:0]
    dtype = _logits_type(node, x, head.rows)
    head = _for_all_chunks(work, head)
    teachers_head = _for_all_chunks(work, rest[1][: head.rows]) if op.teaching else head
    for rows in _chunks(x, dtype):
        with work.briefly():
            logits = _logits(work, x, head, dtype, count, rows)
            dlogits = replace(logits, dtype=DType.BF16) if dtype is DType.F16 else logits
            results = losses[rows], top[rows], logits
            scoring = targets[rows], dlosses[rows], count, rows.start, op.cap
            if op.teaching:
                theirs = _logits(work, rest[0], teachers_head, DType.F32, count, rows)
                teaching = op.teaching.temperature, op.teaching.weight, op.teaching.cap
                work.add(
                    DIVERGENCE.bind_rows(logits.rows, *results, *scoring, bool(gradients), theirs, *teaching)
                )
            else:
                function = FOR_FLOAT16[bool(op.cap)] if dtype is DType.F16 else FOR_FLOAT32
                written = dlogits if gradients else None
                work.add(function.bind_rows(logits.rows, *results, written, *scoring, softmaxes[rows]))
            product = functools.partial(Product, live=count, skipped=rows.start)
            for dx in gradients[:1]:
                multiply(work, product(dx[rows], dlogits, head))
            for dhead in gradients[1:]:
                addend = dhead if node.accumulate or rows.start else None
                multiply(work, product(dhead, dlogits, x[rows], transpose_a=True, addend=addend))
    return work.launches


@implements(ops.OutputLossBackwardBand, takes_workspace, weight=1, narrow=lambda _: [1])
def _band(node: Node[ops.OutputLossBackwardBand], *arrays: CardArray, work: Workspace) -> Launch:
    dband, x, band, targets, count, dlosses, softmaxes = arrays
    band = _for_all_chunks(work, band)
    for rows in _chunks(x, DType.F32):
        with work.briefly():
            logits = _logits(work, x, band, DType.F32, count, rows)
            by_row = logits, targets[rows], dlosses[rows], softmaxes[rows]
            work.add(
                band_gradient.bind_rows(logits.rows, *by_row, count, rows.start, node.op.first, node.op.cap)
            )
            addend = dband if rows.start else None
            multiply(
                work, Product(dband, logits, x[rows], True, addend=addend, live=count, skipped=rows.start)
            )
    return work.launches
