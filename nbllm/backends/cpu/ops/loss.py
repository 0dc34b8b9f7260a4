"""The output projection and the loss, over one chunk of rows at a time."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from nbllm.backends.cpu.compiler import implements, inline
from nbllm.backends.cpu.gemm.choice import bind_matmul
from nbllm.backends.cpu.gemm.matmul import matmul_scratch
from nbllm.backends.cpu.gemm.panels import KeptWeights
from nbllm.backends.cpu.gemm.tile import LINE, zero
from nbllm.backends.cpu.ops.activation import soft_cap
from nbllm.backends.cpu.partition import padded
from nbllm.backends.cpu.simd.vector import (
    Vector,
    exp,
    lane_numbers,
    load,
    max_lane,
    maximum,
    prefetch,
    splat,
    store,
    sum_lanes,
    where,
)
from nbllm.backends.cpu.stages import kernel, sealed
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import Floats, In, Ints, Out, OutFloats, OutInts
from nbllm.dtypes import Array, Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch
from nbllm.runtime.precision import Products

#: Enough rows to repay packing the whole output matrix. Its gradient is also rewritten for each chunk, so
#: there twice as many pay, while the logits stay a small part of what training the matrix takes.
CHUNK_ROWS = 256
#: A chunk is larger than the caches, so the first pass over a row asks for the logits this far ahead.
AHEAD = 1024
#: The logit of a token that cannot come. It is finite, as its probability of zero is multiplied by it.
IMPOSSIBLE = -1e9


@inline
def _cap_and_pad(logits: Out, t: int, vocabulary: int, cap: float, padding: float) -> None:
    for j in range(0, logits.shape[1] if cap else 0, WIDTH):
        store(logits, t, j, soft_cap(load(logits, t, j), cap))
    for j in range(vocabulary, logits.shape[1]):
        logits[t, j] = padding


@inline
def _peak(logits: Out, t: int) -> tuple[float, float]:
    """The largest logit, and the first place that has it."""
    peaks = splat(-math.inf)
    places = splat(0.0)
    for j in range(0, logits.shape[1], WIDTH):
        for line in range(j, j + WIDTH, LINE):
            prefetch(logits, t, line + AHEAD)
        places = where(peaks < load(logits, t, j), float(j), places)
        peaks = maximum(load(logits, t, j), peaks)
    peak = max_lane(peaks)
    return peak, -max_lane(where(peaks < peak, -float(logits.shape[1]), 0.0 - places - lane_numbers()))


@inline
def _at_target(logit: float, dloss: float, bend: float) -> float:
    """The amount by which the target's gradient is below another token's.

    A cap's slope is 1 − bend · logit².
    """
    return dloss * (1 - logit * bend * logit)


@inline
def _gradient(logits: Vector, peak: float, factor: float, bend: float) -> Vector:
    return exp(logits - peak) * factor * (1.0 - logits * bend * logits)


@kernel
def cross_entropy(
    tasks: range,
    losses: OutFloats,
    top: OutInts,
    logits: Out,
    targets: Ints,
    dlosses: Floats,
    vocabulary: int,
    cap: float,
    backward: bool,
    softmaxes: Out,
) -> None:
    """Computes each row's loss and top choice from logits (rows, V in whole vectors).

    With `backward`, their gradient replaces the logits. `softmaxes` may be empty.
    """
    columns = logits.shape[1]
    bend = 1 / (cap * cap) if cap else 0.0
    for t in tasks:
        _cap_and_pad(logits, t, vocabulary, cap, -math.inf)
        peak, top[t] = _peak(logits, t)
        shortfall = peak - logits[t, targets[t]]
        totals = splat(0.0)
        keeps_weights = backward and not cap  # a cap's slope needs the logits once more
        at_target = _at_target(logits[t, targets[t]], dlosses[t], bend)
        for j in range(0, columns, WIDTH):
            weights = exp(load(logits, t, j) - peak)
            totals = totals + weights
            if keeps_weights:
                store(logits, t, j, weights)
        total = sum_lanes(totals)
        losses[t] = math.log(total) + shortfall
        if backward:
            factor = dlosses[t] / total
            if len(softmaxes):
                softmaxes[t, 0] = peak
                softmaxes[t, 1] = factor
            for j in range(0, vocabulary, WIDTH):
                value = load(logits, t, j)
                if keeps_weights:
                    store(logits, t, j, value * factor)
                else:
                    store(logits, t, j, _gradient(value, peak, factor, bend))
            logits[t, targets[t]] -= at_target


@kernel
def band_gradient(
    tasks: range, logits: Out, targets: Ints, dlosses: Floats, softmaxes: In, first: int, cap: float
) -> None:
    """Replaces the logits of the tokens from `first` on by the very gradient that `cross_entropy` gives."""
    columns = logits.shape[1]
    bend = 1 / (cap * cap) if cap else 0.0
    for t in tasks:
        _cap_and_pad(logits, t, columns, cap, 0.0)
        target = targets[t] - first
        has_target = 0 <= target < columns
        at_target = _at_target(logits[t, target], dlosses[t], bend) if has_target else 0.0
        for j in range(0, columns, WIDTH):
            store(logits, t, j, _gradient(load(logits, t, j), softmaxes[t, 0], softmaxes[t, 1], bend))
        if has_target:
            logits[t, target] -= at_target


@inline
def _softened(logits: Vector, peak: float, temperature: float) -> Vector:
    return (logits - peak) * (1 / temperature)


@kernel
def divergence(
    tasks: range,
    losses: OutFloats,
    top: OutInts,
    logits: Out,
    targets: Ints,
    dlosses: Floats,
    vocabulary: int,
    cap: float,
    backward: bool,
    teacher: Out,
    teacher_vocabulary: int,
    temperature: float,
    weight: float,
    teacher_cap: float,
) -> None:
    """Computes the loss of `ops.Teaching`, in the manner of `cross_entropy`.

    The teacher's logits have the student's shape, and are overwritten.
    """
    bend = 1 / (cap * cap) if cap else 0.0
    for t in tasks:
        _cap_and_pad(logits, t, vocabulary, cap, IMPOSSIBLE)
        _cap_and_pad(teacher, t, teacher_vocabulary, teacher_cap, IMPOSSIBLE)
        peak, top[t] = _peak(logits, t)
        teacher_peak, _ = _peak(teacher, t)
        totals = soft_totals = teacher_totals = differences = splat(0.0)
        for j in range(0, logits.shape[1], WIDTH):
            ours = _softened(load(logits, t, j), peak, temperature)
            theirs = _softened(load(teacher, t, j), teacher_peak, temperature)
            shares = exp(theirs)
            store(teacher, t, j, shares)
            teacher_totals = teacher_totals + shares
            differences = differences + shares * (theirs - ours)
            soft_totals = soft_totals + exp(ours)
            if weight < 1:
                totals = totals + exp(load(logits, t, j) - peak)
        total = sum_lanes(totals) if weight < 1 else 1.0
        soft_total = sum_lanes(soft_totals)
        teacher_total = sum_lanes(teacher_totals)
        target_logit = logits[t, targets[t]]
        kl = sum_lanes(differences) / teacher_total + math.log(soft_total / teacher_total)
        losses[t] = weight * kl + (1 - weight) * (math.log(total) + peak - target_logit)
        if backward:
            soft = dlosses[t] * weight / temperature
            hard = dlosses[t] * (1 - weight)
            for j in range(0, vocabulary, WIDTH):
                value = load(logits, t, j)
                gradient = exp(_softened(value, peak, temperature)) * (soft / soft_total)
                gradient = gradient - load(teacher, t, j) * (soft / teacher_total)
                if weight < 1:
                    gradient = gradient + exp(value - peak) * (hard / total)
                store(logits, t, j, gradient * (1.0 - value * bend * value))
            logits[t, targets[t]] -= hard * (1 - target_logit * bend * target_logit)


def _by_chunk(
    count: Array,
    chunk: Array,
    bind_chunk: Callable[[int, int], Sequence[Launch]],
    unscored: Callable[[int], Sequence[Array]],
    capacity: int,
) -> Launch:
    """Goes over the first count[0] rows in even chunks, and zeroes what `unscored` gives for that count."""

    @functools.lru_cache(maxsize=4)
    def bind_rows(scored: int) -> Launch:
        chunks = math.ceil(scored / len(chunk))
        bounds = [(scored * part // chunks, scored * (part + 1) // chunks) for part in range(chunks)]
        by_chunk = (each for pair in bounds for each in bind_chunk(*pair))
        return sealed([*map(zero.bind, unscored(scored)), *by_chunk])

    def run() -> None:
        bind_rows(int(count[0]))()

    bind_rows(capacity)  # compiles now, not in the first step
    return run


def _scratch(node: Node[ops.OutputLoss], workers: int) -> list[Shape]:
    """The shapes of a chunk of logits and of the GEMM's scratch.

    A teacher's chunk lies below the student's.
    """
    x, weight = node.inputs[:2]
    is_doubled = isinstance(node.op, ops.OutputLossBackward | ops.OutputLossBackwardBand)
    rows = min(x.shape[0], CHUNK_ROWS * (2 if is_doubled else 1))
    if getattr(node.op, "teaching", None):
        rows = 2 * min(rows, CHUNK_ROWS)
    # The extra vector keeps the rows of a round-sized vocabulary out of each other's cache sets.
    return [(rows, padded(weight.shape[0]) + WIDTH), *matmul_scratch(node, workers)]


@implements(ops.OutputLoss, _scratch, weight=(1, 5))
@implements(ops.OutputLossBackward, _scratch, weight=(1, 5))
@implements(ops.OutputLossBackwardInput, _scratch, weight=(1, 5))
@implements(ops.OutputLossBackwardDeferred, _scratch, weight=1)
def _output_loss(
    node: Node[ops.OutputLoss], *arrays: Array, products: Products = "f32", kept: KeptWeights | None = None
) -> Launch:
    losses, top, *gradients = arrays[: len(node.outputs)]
    x, weight, targets, count, *rest = arrays[len(node.outputs) : len(node.tensors)]
    chunk, *scratch = arrays[len(node.tensors) :]
    dtype = node.inputs[1].dtype
    vocabulary = weight.shape[0]
    teaching = node.op.teaching
    dlosses = rest[-1] if gradients else losses
    softmaxes = gradients.pop() if isinstance(node.op, ops.OutputLossBackwardDeferred) else chunk[:0]
    if teaching:
        chunk, teachers_chunk = np.split(chunk, 2)

    def bind_loss(rows: slice, logits: Array) -> list[Launch]:
        by_row = losses[rows], top[rows], logits, targets[rows], dlosses[rows]
        common = *by_row, vocabulary, node.op.cap, bool(gradients)
        if not teaching:
            return [cross_entropy.bind(*common, softmaxes[rows])]
        states = rest[0][rows]
        head = rest[1][:vocabulary]
        theirs = teachers_chunk[: len(logits)]
        return [
            bind_matmul(
                theirs[:, : len(head)], states, head, scratch, node.inputs[5].dtype, True, None, products
            ),
            divergence.bind(*common, theirs, len(head), teaching.temperature, teaching.weight, teaching.cap),
        ]

    def bind_chunk(start: int, stop: int) -> Sequence[Launch]:
        rows = slice(start, stop)
        padded_logits = chunk[: stop - start]
        logits = padded_logits[:, :vocabulary]
        launches = [
            bind_matmul(
                logits, x[rows], weight, scratch, dtype, transpose_b=True, products=products, kept=kept
            ),
            *bind_loss(rows, padded_logits),
        ]
        for dx in gradients[:1]:
            launches.append(
                bind_matmul(dx[rows], logits, weight, scratch, dtype, products=products, kept=kept)
            )
        for dweight in gradients[1:]:
            addend = dweight if node.accumulate or start > 0 else None
            launches.append(
                bind_matmul(dweight, logits.T, x[rows], scratch, addend=addend, products=products)
            )
        return launches

    def unscored(scored: int) -> Sequence[Array]:
        by_row = [losses[None, scored:], top[None, scored:].view(np.float32)]
        by_row += [dx[scored:] for dx in gradients[:1]]
        return by_row + (gradients[1:] if scored == 0 and not node.accumulate else [])

    return _by_chunk(count, chunk, bind_chunk, unscored, len(x))


@implements(ops.OutputLossBackwardBand, _scratch, weight=1)
def _band(node: Node[ops.OutputLossBackwardBand], *arrays: Array, products: Products = "f32") -> Launch:
    dband, x, band, targets, count, dlosses, softmaxes, chunk, *scratch = arrays

    def bind_chunk(start: int, stop: int) -> Sequence[Launch]:
        rows = slice(start, stop)
        logits = chunk[: stop - start, : len(band)]
        by_row = logits, targets[rows], dlosses[rows], softmaxes[rows]
        addend = dband if start > 0 else None
        return [
            bind_matmul(logits, x[rows], band, scratch, node.inputs[1].dtype, True, None, products),
            band_gradient.bind(*by_row, node.op.first, node.op.cap),
            bind_matmul(dband, logits.T, x[rows], scratch, addend=addend, products=products),
        ]

    return _by_chunk(count, chunk, bind_chunk, lambda scored: [] if scored else [dband], len(x))
