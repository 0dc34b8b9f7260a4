"""The kernels of a recurrent layer: a short causal convolution, and then the gated delta rule or a scan."""

import math
from typing import Any

from numpy import float32

from nbllm.backends.cuda.compiler import THREADS, device, implements, kernel
from nbllm.backends.cuda.driver.card import WARP
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.reductions import ZERO, lanes_sum, warp_dot
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import In, Ints, Out
from nbllm.dtypes import Shape
from nbllm.graph import recurrent
from nbllm.graph.graph import Node
from nbllm.graph.recurrent import CHUNK, FORGETTING, LARGEST_HEAD
from nbllm.runtime.backend import InTurn, Launch

# The short causal convolution. Each thread takes one channel.


@kernel
def convolution(y: Out, x: In, weight: In, starts: Ints, direction: int) -> None:
    taps = weight.shape[1]
    for t in range(cuda.blockIdx.x, len(y), cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, y.shape[1], THREADS):
            total = ZERO
            for distance in range(taps):
                other = t + direction * distance
                if other < len(y) and starts[max(t, other)] <= min(t, other):
                    total += x[other, j] * weight[j, taps - 1 - distance]
            y[t, j] = total


@kernel
def convolution_backward_weight(dweight: Out, dy: In, x: In, starts: Ints) -> None:
    """The grid is (runs of channels, taps)."""
    j = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    distance = cuda.blockIdx.y
    total = ZERO
    if j < len(dweight):
        for t in range(len(x)):
            if starts[t] <= t - distance:
                total += dy[t, j] * x[t - distance, j]
        dweight[j, dweight.shape[1] - 1 - distance] = total


@implements(recurrent.Convolution)
def _convolution(node: Node[recurrent.Convolution], *arrays: CardArray) -> Launch:
    return convolution.bind_rows(arrays[0].rows, *arrays, 1 if node.op.reverse else -1)


@implements(recurrent.ConvolutionBackwardWeight)
def _convolution_backward_weight(node: Node, *arrays: CardArray) -> Launch:
    channels, taps = arrays[0].shape
    return convolution_backward_weight.bind((-(-channels // THREADS), taps), *arrays)


# The gated delta rule. A state's columns are independent, so a warp keeps one in registers for all tokens.
#
# Given the errors, its rows are independent too. The backward pass goes over the columns for dv, over the
# rows for dq and dk, and then over each chunk for dg, which the state that was kept before the chunk anchors.

#: A lane has every 32nd element of a row or column.
HELD = LARGEST_HEAD // WARP


def warp_kernel(function: Any) -> kernel:
    return kernel(function, WARP, blocks=8)


@device
def _held(x: In, t: int, first: int, size: int, part: int) -> Any:
    """A lane's element of the `size` columns from `first` on, or zero past their end."""
    at = part * WARP + cuda.threadIdx.x
    return x[t, first + at] if at < size else ZERO


@device
def _dot(line: Any, x: In, t: int, first: int, size: int) -> Any:
    total = ZERO
    for part in range(HELD):
        total += line[part] * _held(x, t, first, size, part)
    return lanes_sum(total, WARP)


@device
def _add(line: Any, factor: Any, x: In, t: int, first: int, size: int) -> None:
    for part in range(HELD):
        line[part] += factor * _held(x, t, first, size, part)


@device
def _fade(line: Any, g: In, starts: Ints, t: int, head: int) -> None:
    decay = ZERO if len(starts) and starts[t] == t else math.exp(g[t, head])
    for part in range(HELD):
        line[part] *= decay


@device
def _clear(line: Any) -> None:
    for part in range(HELD):
        line[part] = ZERO


@device
def _keep(states: Out, line: Any, top: int, column: int, size: int) -> None:
    for part in range(HELD):
        if part * WARP + cuda.threadIdx.x < size:
            states[top + part * WARP + cuda.threadIdx.x, column] = line[part]


@device
def _kept(states: In, top: int, column: int, size: int, part: int) -> Any:
    at = part * WARP + cuda.threadIdx.x
    return states[top + at, column] if at < size else ZERO


@warp_kernel
def delta_rule(
    y: Out, errors: Out, states: Out, q: In, k: In, v: In, g: In, beta: In, starts: Ints, last_row: Ints
) -> None:
    """The grid is (D, H). With `last_row` and no `starts`, `states` is one state to carry on."""
    size = cuda.gridDim.x
    head = cuda.blockIdx.y
    column = head * size + cuda.blockIdx.x
    group = head * size % q.shape[1]
    line = cuda.local.array(HELD, float32)
    for part in range(HELD):
        line[part] = ZERO if len(starts) else _kept(states, 0, column, size, part)
    for t in range(len(y) if len(starts) else last_row[0] + 1):
        if len(starts) and t % CHUNK == 0:
            _keep(states, line, t // CHUNK * size, column, size)
        _fade(line, g, starts, t, head)
        error = v[t, column] - _dot(line, k, t, group, size)
        _add(line, beta[t, head] * error, k, t, group, size)
        read = _dot(line, q, t, group, size)
        if cuda.threadIdx.x == 0:
            y[t, column] = read
            if len(errors):
                errors[t, column] = error
    if not len(starts):
        _keep(states, line, 0, column, size)


@warp_kernel
def delta_rule_by_column(
    dwrites: Out, anchors: Out, dy: In, states: In, q: In, k: In, g: In, beta: In, starts: Ints
) -> None:
    """dwrites is the gradient of beta · error. A head's anchors sum to dg of their chunk's first token."""
    size = cuda.gridDim.x
    head = cuda.blockIdx.y
    column = head * size + cuda.blockIdx.x
    group = head * size % q.shape[1]
    line = cuda.local.array(HELD, float32)
    _clear(line)
    for t in range(len(dy) - 1, -1, -1):
        _add(line, dy[t, column], q, t, group, size)
        dwrite = _dot(line, k, t, group, size)
        _add(line, -beta[t, head] * dwrite, k, t, group, size)
        _fade(line, g, starts, t, head)
        dwrites[t, column] = dwrite
        if t % CHUNK == 0:
            total = ZERO
            for part in range(HELD):
                total += line[part] * _kept(states, t // CHUNK * size, column, size, part)
            anchors[t // CHUNK, column] = lanes_sum(total, WARP)


@warp_kernel
def delta_rule_by_row(
    dq: Out, dk: Out, moved: Out, dwrites: In, dy: In, errors: In, q: In, k: In, g: In, beta: In, starts: Ints
) -> None:
    """The grid is (D, G). A head's `moved` sum to the change in dg from their token to the next."""
    size = cuda.gridDim.x
    line = cuda.local.array(HELD, float32)
    row = cuda.blockIdx.y * size + cuda.blockIdx.x
    writes = cuda.threadIdx.x == 0
    for head in range(cuda.blockIdx.y, g.shape[1], cuda.gridDim.y):
        first = head * size
        adds = head >= cuda.gridDim.y
        _clear(line)
        for t in range(len(dy)):
            _fade(line, g, starts, t, head)
            as_query = _dot(line, dy, t, first, size)
            as_key = -beta[t, head] * _dot(line, dwrites, t, first, size)
            own = beta[t, head] * warp_dot(dy, errors, t, first, size, cuda.threadIdx.x)
            _add(line, k[t, row] * beta[t, head], errors, t, first, size)
            if writes:
                dq[t, row] = (dq[t, row] if adds else ZERO) + as_query + own * k[t, row]
                dk[t, row] = (dk[t, row] if adds else ZERO) + as_key + own * q[t, row]
                moved[t, first + cuda.blockIdx.x] = -q[t, row] * as_query - k[t, row] * as_key
        _clear(line)
        for t in range(len(dy) - 1, -1, -1):
            as_write = beta[t, head] * _dot(line, errors, t, first, size)
            _add(line, q[t, row], dy, t, first, size)
            _add(line, -k[t, row] * beta[t, head], dwrites, t, first, size)
            _fade(line, g, starts, t, head)
            if writes:
                dk[t, row] += as_write
                moved[t, first + cuda.blockIdx.x] += k[t, row] * as_write


@device
def _sum_of_row(x: In, t: int, first: int, size: int) -> Any:
    total = ZERO
    for j in range(first + cuda.threadIdx.x, first + size, WARP):
        total += x[t, j]
    return lanes_sum(total, WARP)


@warp_kernel
def delta_rule_by_chunk(
    dv: Out, dg: Out, dbeta: Out, anchors: In, moved: In, errors: In, beta: In, starts: Ints, size: int
) -> None:
    """The grid is (chunks, H). dv holds dwrites until now."""
    chunk = cuda.blockIdx.x
    head = cuda.blockIdx.y
    crossing = _sum_of_row(anchors, chunk, head * size, size)
    for t in range(chunk * CHUNK, min((chunk + 1) * CHUNK, len(dv))):
        crossing = ZERO if starts[t] == t else crossing
        dg[t, head] = crossing
        dbeta[t, head] = warp_dot(dv, errors, t, head * size, size, cuda.threadIdx.x)
        crossing += _sum_of_row(moved, t, head * size, size)
        for j in range(head * size + cuda.threadIdx.x, (head + 1) * size, WARP):
            dv[t, j] *= beta[t, head]


def _grid(values: CardArray, beta: CardArray) -> tuple[int, int]:
    return values.shape[1] // beta.shape[1], beta.shape[1]


@implements(recurrent.DeltaRule)
def _delta_rule(node: Node, y: CardArray, *arrays: CardArray) -> Launch:
    return delta_rule.bind(_grid(y, arrays[-2]), y, *arrays, y.nothing())


@implements(recurrent.CachedDeltaRule)
def _cached_delta_rule(node: Node, y: CardArray, *arrays: CardArray) -> Launch:
    return delta_rule.bind(_grid(y, arrays[-2]), y, y[:0], *arrays[:-1], y.nothing(), arrays[-1])


def _backward_scratch(node: Node, _: int) -> list[Shape]:
    tokens, width = node.inputs[0].shape
    return [(-(-tokens // CHUNK), width), (tokens, width)]


@implements(recurrent.DeltaRuleBackward, _backward_scratch)
def _delta_rule_backward(node: Node, *arrays: CardArray) -> Launch:
    dq, dk, dv, dg, dbeta, dy, errors, states, q, k, g, beta, starts, anchors, moved = arrays
    size, heads = _grid(dy, beta)
    given = q, k, g, beta, starts
    return InTurn(
        [
            delta_rule_by_column.bind((size, heads), dv, anchors, dy, states, *given),
            delta_rule_by_row.bind((size, q.shape[1] // size), dq, dk, moved, dv, dy, errors, *given),
            delta_rule_by_chunk.bind(
                (anchors.rows, heads), dv, dg, dbeta, anchors, moved, errors, beta, starts, size
            ),
        ]
    )


# Mamba-2's recurrence. A warp keeps one column of a state. The CPU's kernels describe the arguments.


@warp_kernel
def scan(
    y: Out,
    carried: Out,
    readers: In,
    keys: In,
    values: In,
    g: In,
    starts: Ints,
    last_row: Ints,
    key_runs: int,
    step: int,
) -> None:
    """The grid is (the columns of a run of y, those runs)."""
    heads = g.shape[1]
    size = keys.shape[1] // key_runs
    column = cuda.blockIdx.y * cuda.gridDim.x + cuda.blockIdx.x
    tokens = len(y) if len(starts) else last_row[0] + 1
    first_head = cuda.blockIdx.y * heads // cuda.gridDim.y
    line = cuda.local.array(HELD, float32)
    for head in range(first_head, first_head + heads // cuda.gridDim.y):
        first = head * key_runs // heads * size
        for part in range(HELD):
            line[part] = ZERO if len(starts) else _kept(carried, 0, column, size, part)
        for count in range(tokens):
            t = count if step > 0 else tokens - 1 - count
            if step > 0 or count:
                _fade(line, g, starts, max(t, t - step), head)
            _add(line, values[t, column], keys, t, first, size)
            read = _dot(line, readers, t, first, size)
            if cuda.threadIdx.x == 0:
                y[t, column] = read + (y[t, column] if head > first_head else ZERO)
    if not len(starts):
        _keep(carried, line, 0, column, size)


@warp_kernel
def scan_backward_fading(dg: Out, dy: In, y: In, dv: In, v: In, g: In, starts: Ints) -> None:
    """The grid is (H)."""
    head = cuda.blockIdx.x
    size = v.shape[1] // g.shape[1]
    crossing = ZERO
    for t in range(len(g) - 1, -1, -1):
        read = warp_dot(y, dy, t, head * size, size, cuda.threadIdx.x)
        crossing += read - warp_dot(v, dv, t, head * size, size, cuda.threadIdx.x)
        if starts[t] == t or g[t, head] < FORGETTING:
            crossing = ZERO
        dg[t, head] = crossing


def _bind_scan(y: CardArray, runs: int, *arguments: Any) -> Launch:
    return scan.bind((y.shape[1] // runs, runs), y, *arguments)


@implements(recurrent.Scan)
def _scan(node: Node[recurrent.Scan], y: CardArray, *arrays: CardArray) -> Launch:
    return _bind_scan(y, arrays[3].shape[1], y[:0], *arrays, y.nothing(), node.op.groups, 1)


@implements(recurrent.CachedScan)
def _cached_scan(node: Node[recurrent.CachedScan], y: CardArray, *arrays: CardArray) -> Launch:
    return _bind_scan(y, arrays[4].shape[1], *arrays[:-1], y.nothing(), arrays[-1], node.op.groups, 1)


@implements(recurrent.ScanBackward)
def _scan_backward(node: Node[recurrent.ScanBackward], *arrays: CardArray) -> Launch:
    dq, dk, dv, dg, dy, y, q, k, v, g, starts = arrays
    groups = node.op.groups
    heads = g.shape[1]
    common = g, starts, y.nothing()
    return InTurn(
        [
            _bind_scan(dq, groups, dq[:0], dy, v, k, *common, heads, 1),
            _bind_scan(dk, groups, dq[:0], v, dy, q, *common, heads, -1),
            _bind_scan(dv, heads, dq[:0], k, q, dy, *common, groups, -1),
            scan_backward_fading.bind((heads,), dg, dy, y, dv, v, g, starts),
        ]
    )
