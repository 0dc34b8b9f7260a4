"""The kernels of a recurrent layer: a short causal convolution, and then the gated delta rule."""

import math

import numpy as np

from nbllm.backends.cpu.compiler import implements, inline, subroutine
from nbllm.backends.cpu.gemm.tile import LINE, copy_block, fill_block, multiply, transpose_block
from nbllm.backends.cpu.ops.rows import bind_transpose
from nbllm.backends.cpu.partition import padded, vectors_in_a_row
from nbllm.backends.cpu.simd.vector import broadcast, load, splat, store, sum_lanes, where
from nbllm.backends.cpu.stages import in_turn, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import In, Ints, Out, Scratch
from nbllm.dtypes import Array, Shape
from nbllm.graph import recurrent
from nbllm.graph.graph import Node
from nbllm.graph.recurrent import CHUNK
from nbllm.runtime.backend import Launch

# The short causal convolution. Its weight is transposed into `taps` (K, C), so that lanes are channels.


@kernel
def convolution(tasks: range, y: Out, x: In, taps: In, starts: Ints, direction: int) -> None:
    for t in tasks:
        for j in range(0, y.shape[1], WIDTH):
            total = splat(0.0)
            for distance in range(len(taps)):
                other = t + direction * distance
                if other < len(y) and starts[max(t, other)] <= min(t, other):
                    total = total + load(x, other, j) * load(taps, len(taps) - 1 - distance, j)
            store(y, t, j, total)


@kernel
def convolution_backward_weight(tasks: range, taps: Out, dy: In, x: In, starts: Ints) -> None:
    for vector in tasks:
        j = vector * WIDTH
        for distance in range(len(taps)):
            total = splat(0.0)
            for t in range(len(x)):
                if starts[t] <= t - distance:
                    total = total + load(dy, t, j) * load(x, t - distance, j)
            store(taps, len(taps) - 1 - distance, j, total)


@implements(recurrent.Convolution, lambda node, _: [node.inputs[1].shape[::-1]])
def _convolution(node: Node[recurrent.Convolution], *arrays: Array) -> Launch:
    y, x, weight, starts, taps = arrays
    direction = 1 if node.op.reverse else -1
    return in_turn([bind_transpose(taps, weight), convolution.bind(y, x, taps, starts, direction)])


@implements(recurrent.ConvolutionBackwardWeight, lambda node, _: [node.outputs[0].shape[::-1]])
def _convolution_backward_weight(node: Node, *arrays: Array) -> Launch:
    dweight, *inputs, taps = arrays
    sums = convolution_backward_weight.bind(taps, *inputs, tasks=vectors_in_a_row(taps))
    return in_turn([sums, bind_transpose(dweight, taps)])


# The gated delta rule, a chunk of n tokens at a time, so that nearly all of its work is products.
#
# Token s writes u[s] = beta · error under its key. A later token t reads the state in two ways, with its
# query and with its key, and so `readers` (2n, D) stacks the queries on the keys. A reader finds
#
#     kept[t] · Sᵀ · reader + the sum over s of fading[t, s] · (reader · k[s]) · u[s],
#
# where S is the state before the chunk.
# Only u needs a loop over tokens, as each error depends on earlier ones.

# A worker's matrices. The backward pass has the gradient of the state in STATE.
FORWARD_MATRICES = 7
BACKWARD_MATRICES = 10
STATE, READERS, FADING, SCORES, WRITES, READS, TRANSPOSE = range(FORWARD_MATRICES)
DSCORES, DREADERS, DKEYS = range(FORWARD_MATRICES, BACKWARD_MATRICES)
#: The row of FADING, below the matrix itself, that holds `kept`.
KEPT = CHUNK
#: Smaller shares become zero, which keeps slow subnormal numbers out of the products.
NEGLIGIBLE = 1e-15
NO_INDICES = np.zeros(0, np.int32)


@subroutine
def _scale_rows(x: Out, factors: In, row: int) -> None:
    for t in range(len(x)):
        for j in range(0, x.shape[1], WIDTH):
            store(x, t, j, load(x, t, j) * broadcast(factors, row, t))


@subroutine
def _fade_state(state: Out, factor: float) -> None:
    for i in range(len(state)):
        for j in range(0, state.shape[1], WIDTH):
            store(state, i, j, load(state, i, j) * factor)


@subroutine
def _fade_scores(scores: Out, fading: In) -> None:
    for t in range(len(scores)):
        for j in range(0, scores.shape[1], WIDTH):
            store(scores, t, j, load(scores, t, j) * load(fading, t % scores.shape[1], j))


@subroutine
def _dot(a: In, b: In) -> float:
    products = splat(0.0)
    for i in range(len(a)):
        for j in range(0, a.shape[1], WIDTH):
            products = products + load(a, i, j) * load(b, i, j)
    return float(sum_lanes(products))


@inline
def _begins_sample(starts: Ints, t: int) -> bool:
    return len(starts) > 0 and starts[t] == t


@subroutine
def _open_chunk(q: In, k: In, g: In, starts: Ints, first: int, work: Scratch) -> None:
    """Fills READERS, FADING and SCORES (2n, n), and leaves the keys in TRANSPOSE."""
    n, size = q.shape
    kept = 1.0
    readers = work[READERS, : 2 * n, :size]
    fading = work[FADING, :, :n]
    scores = work[SCORES, : 2 * n, :n]
    copy_block(readers, q)
    copy_block(readers[n:], k)
    transpose_block(work[TRANSPOSE], k)
    for t in range(n):
        decay = 0.0 if _begins_sample(starts, first + t) else math.exp(g[t, 0])
        for j in range(0, n, WIDTH):
            faded = load(fading, t - 1, j) * decay if t else splat(0.0)
            store(fading, t, j, where(faded < NEGLIGIBLE, 0.0, faded))
        kept = 0.0 if kept * decay < NEGLIGIBLE else kept * decay
        fading[t, t] = 1.0
        fading[KEPT, t] = kept
    multiply(scores, readers, work[TRANSPOSE], scores, False)
    _fade_scores(scores, fading)


@subroutine
def _chunk_forward(y: Out, errors: Out, v: In, beta: In, work: Scratch) -> None:
    """Computes y for the open chunk, and advances the state over it. `errors` may be empty."""
    n, size = v.shape
    state = work[STATE, :size, :size]
    fading = work[FADING]
    scores = work[SCORES]
    reads = work[READS, : 2 * n, :size]
    writes = work[WRITES, :n, :size]
    _scale_rows(work[READERS, :n, :size], fading, KEPT)
    _scale_rows(work[READERS, n : 2 * n, :size], fading, KEPT)
    multiply(reads, work[READERS, : 2 * n, :size], state, reads, False)
    for t in range(n):
        for j in range(0, size, WIDTH):
            error = load(v, t, j) - load(reads, n + t, j)
            for s in range(t):
                error = error - broadcast(scores, n + t, s) * load(writes, s, j)
            store(writes, t, j, error * beta[t, 0])
            if len(errors):
                store(errors, t, j, error)
    multiply(y, scores[:n, :n], writes, reads, True)
    _scale_rows(writes, fading, n - 1)
    _fade_state(state, fading[KEPT, n - 1])
    multiply(state, work[TRANSPOSE, :size, :n], writes, state, True)


@subroutine
def _run_head(
    y: Out, errors: Out, states: Out, q: In, k: In, v: In, g: In, beta: In, starts: Ints, work: Scratch
) -> None:
    """Runs one head over all its chunks. If `starts` is empty, `states` is one state to carry on."""
    size = v.shape[1]
    state = work[STATE, :size, :size]
    if len(starts):
        fill_block(state, 0.0)
    else:
        copy_block(state, states)
    for first in range(0, len(y), CHUNK):
        rows = slice(first, min(first + CHUNK, len(y)))
        if len(starts):
            copy_block(states[first // CHUNK * size :], state)
        _open_chunk(q[rows], k[rows], g[rows], starts, first, work)
        _chunk_forward(y[rows], errors[rows], v[rows], beta[rows], work)
    if not len(starts):
        copy_block(states, state)


@kernel
def delta_rule(
    tasks: range,
    worker: int,
    y: Out,
    errors: Out,
    states: Out,
    q: In,
    k: In,
    v: In,
    g: In,
    beta: In,
    starts: Ints,
    last_row: Ints,
    work: Scratch,
) -> None:
    """Runs the delta rule over samples that `starts` marks, or up to `last_row`.

    The other of the two is empty.
    """
    size = v.shape[1] // g.shape[1]
    tokens = last_row[0] + 1 if len(last_row) else len(y)
    for head in tasks:
        own = slice(head * size, (head + 1) * size)
        group = head * size % q.shape[1]
        _run_head(
            y[:tokens, own],
            errors[:, own],
            states[:, own],
            q[:, group : group + size],
            k[:, group : group + size],
            v[:, own],
            g[:, head:],
            beta[:, head:],
            starts,
            work[worker * FORWARD_MATRICES :],
        )


@subroutine
def _chunk_backward_values(dv: Out, dbeta: Out, dy: In, errors: In, beta: In, work: Scratch) -> None:
    """Computes dv and dbeta for the open chunk.

    It leaves u in WRITES, and the gradient of all the reads in READS.
    """
    n, size = dy.shape
    scores = work[SCORES]
    dreads = work[READS, : 2 * n, :size]
    dwrites = work[DKEYS, :n, :size]
    copy_block(dreads, dy)
    multiply(dwrites, work[READERS, n : 2 * n, :size], work[STATE], dwrites, False)
    _scale_rows(dwrites, work[FADING], n - 1)
    multiply(dwrites, scores[:n, :n].T, dreads, dwrites, True)
    for s in range(n - 1, -1, -1):
        products = splat(0.0)
        for j in range(0, size, WIDTH):
            dwrite = load(dwrites, s, j)
            for t in range(s + 1, n):
                dwrite = dwrite + broadcast(scores, n + t, s) * load(dreads, n + t, j)
            store(dv, s, j, dwrite * beta[s, 0])
            store(dreads, n + s, j, dwrite * -beta[s, 0])
            store(work[WRITES], s, j, load(errors, s, j) * beta[s, 0])
            products = products + dwrite * load(errors, s, j)
        dbeta[s, 0] = sum_lanes(products)


@subroutine
def _chunk_backward_keys(dq: Out, dk: Out, dg: Out, state: In, work: Scratch) -> None:
    """Adds to dq and dk, and takes the gradient of the state back to the chunk's start."""
    n, size = dq.shape
    dstate = work[STATE, :size, :size]
    fading = work[FADING]
    transpose = work[TRANSPOSE]
    readers = work[READERS, : 2 * n, :size]
    dreaders = work[DREADERS, : 2 * n, :size]
    writes = work[WRITES, :n, :size]
    dreads = work[READS, : 2 * n, :size]
    dscores = work[DSCORES, : 2 * n, :n]
    dkeys = work[DKEYS, :n, :size]
    transpose_block(transpose, writes)
    multiply(dscores, dreads, transpose, dscores, False)
    _fade_scores(dscores, fading)
    # What a token reads of its own write does not fade. It is kept out of dg, where it would only cancel.
    for t in range(n):
        for j in range(0, size, WIDTH):
            store(dq, t, j, load(dq, t, j) + load(readers, n + t, j) * dscores[t, t])
            store(dk, t, j, load(dk, t, j) + load(readers, t, j) * dscores[t, t])
        dscores[t, t] = dscores[n + t, t] = 0.0

    _scale_rows(dreads[:n], fading, KEPT)
    _scale_rows(dreads[n:], fading, KEPT)
    transpose_block(transpose, state)
    multiply(dreaders, dreads, transpose, dreaders, False)
    multiply(dreaders, dscores, readers[n:], dreaders, True)
    _scale_rows(writes, fading, n - 1)
    transpose_block(transpose, dstate)
    multiply(dkeys, writes, transpose, dkeys, False)
    multiply(dkeys, dscores.T, readers, dkeys, True)
    _fade_state(dstate, fading[KEPT, n - 1])
    multiply(dstate, readers.T, dreads, dstate, True)

    # dg[t] is the effect of all that is written before t and read from t on.
    crossing = _dot(dstate, state)
    for t in range(n):
        if t and not fading[t, t - 1]:  # nothing crosses, so the rounding errors so far can go too
            crossing = 0.0
        dg[t, 0] = crossing
        moved = splat(0.0)
        for j in range(0, size, WIDTH):
            as_query = load(dreaders, t, j)
            as_key = load(dreaders, n + t, j)
            as_write = load(dkeys, t, j)
            moved = moved + load(readers, n + t, j) * (as_write - as_key) - load(readers, t, j) * as_query
            store(dq, t, j, load(dq, t, j) + as_query)
            store(dk, t, j, load(dk, t, j) + as_key + as_write)
        crossing += sum_lanes(moved)


@kernel
def delta_rule_backward(
    tasks: range,
    worker: int,
    dq: Out,
    dk: Out,
    dv: Out,
    dg: Out,
    dbeta: Out,
    dy: In,
    errors: In,
    states: In,
    q: In,
    k: In,
    g: In,
    beta: In,
    starts: Ints,
    work: Scratch,
) -> None:
    """A task is the heads of one group, as they add to the same dq and dk."""
    heads = g.shape[1]
    size = dy.shape[1] // g.shape[1]
    mine = work[worker * BACKWARD_MATRICES :]
    for group in tasks:
        shared = slice(group * size, (group + 1) * size)
        fill_block(dq[:, shared], 0.0)
        fill_block(dk[:, shared], 0.0)
        for head in range(group, heads, q.shape[1] // size):
            own = slice(head * size, (head + 1) * size)
            fill_block(mine[STATE], 0.0)
            for chunk in range(len(states) // size - 1, -1, -1):
                rows = slice(chunk * CHUNK, (chunk + 1) * CHUNK)
                state = states[chunk * size :, own][:size]
                _open_chunk(q[rows, shared], k[rows, shared], g[rows, head:], starts, chunk * CHUNK, mine)
                given = dy[rows, own], errors[rows, own], beta[rows, head:]
                _chunk_backward_values(dv[rows, own], dbeta[rows, head:], given[0], given[1], given[2], mine)
                _chunk_backward_keys(dq[rows, shared], dk[rows, shared], dg[rows, head:], state, mine)


def _heads(node: Node) -> int:
    return node.inputs[-2].shape[1]


def _scratch(node: Node, workers: int) -> list[Shape]:
    is_backward = isinstance(node.op, recurrent.DeltaRuleBackward)
    size = node.inputs[0 if is_backward else 2].shape[1] // _heads(node)
    matrices = workers * (BACKWARD_MATRICES if is_backward else FORWARD_MATRICES)
    return [(matrices, max(2 * CHUNK, size), padded(max(CHUNK, size)) + LINE)]


@implements(recurrent.DeltaRule, _scratch)
def _delta_rule(node: Node, *arrays: Array) -> Launch:
    return delta_rule.bind(*arrays[:-1], NO_INDICES, arrays[-1], tasks=_heads(node))


@implements(recurrent.CachedDeltaRule, _scratch)
def _cached_delta_rule(node: Node, y: Array, *arrays: Array) -> Launch:
    return delta_rule.bind(y, y[:0], *arrays[:-2], NO_INDICES, *arrays[-2:], tasks=_heads(node))


@implements(recurrent.DeltaRuleBackward, _scratch)
def _delta_rule_backward(node: Node, *arrays: Array) -> Launch:
    dq, _, dv = arrays[:3]
    return delta_rule_backward.bind(*arrays, tasks=_heads(node) * dq.shape[1] // dv.shape[1])
