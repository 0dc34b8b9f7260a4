"""The kernels of Mamba-2's recurrence. One scan gives the result, and three more give the gradients."""

import math

import numpy as np

from nbllm.backends.cpu.compiler import implements, subroutine
from nbllm.backends.cpu.gemm.tile import copy_block, fill_block
from nbllm.backends.cpu.ops.recurrent import NEGLIGIBLE, NO_INDICES
from nbllm.backends.cpu.simd.vector import broadcast, load, splat, store, sum_lanes
from nbllm.backends.cpu.stages import in_turn, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import In, Ints, Out, Scratch
from nbllm.dtypes import Array, Shape
from nbllm.graph import recurrent
from nbllm.graph.graph import Node
from nbllm.graph.recurrent import FORGETTING, LARGEST_HEAD
from nbllm.runtime.backend import Launch

#: A state's columns are independent. A task takes so many, which stay in the L1 cache for all the tokens.
STRIP = 2 * WIDTH


@subroutine
def _scan_strip(
    y: Out, state: Out, readers: In, keys: In, values: In, g: In, starts: Ints, step: int
) -> None:
    """Adds what the readers find to y. With a `step` of −1, time runs backwards."""
    for count in range(len(y)):
        t = count if step > 0 else len(y) - 1 - count
        crossed = max(t, t - step)
        is_fresh = len(starts) > 0 and (count == 0 or starts[crossed] == crossed)
        decay = np.float32(0 if is_fresh else math.exp(g[crossed, 0]))
        if decay < NEGLIGIBLE:
            fill_block(state, 0.0)
        left = load(values, t, 0)
        right = load(values, t, WIDTH) if values.shape[1] > WIDTH else splat(0.0)
        left_sum = right_sum = splat(0.0)
        for i in range(len(state)):
            new_left = load(state, i, 0) * decay + broadcast(keys, t, i) * left
            new_right = load(state, i, WIDTH) * decay + broadcast(keys, t, i) * right
            store(state, i, 0, new_left)
            store(state, i, WIDTH, new_right)
            left_sum = left_sum + broadcast(readers, t, i) * new_left
            right_sum = right_sum + broadcast(readers, t, i) * new_right
        store(y, t, 0, load(y, t, 0) + left_sum)
        if y.shape[1] > WIDTH:
            store(y, t, WIDTH, load(y, t, WIDTH) + right_sum)


@kernel
def scan(
    tasks: range,
    worker: int,
    y: Out,
    carried: Out,
    readers: In,
    keys: In,
    values: In,
    g: In,
    starts: Ints,
    last_row: Ints,
    key_runs: int,
    value_runs: int,
    step: int,
    work: Scratch,
) -> None:
    """Either the keys and readers, or the values and y, have one run of columns for each group of heads.

    Each of y's runs gets the sum over its heads. With `last_row` and no `starts`, `carried` is the state.
    """
    heads = g.shape[1]
    key_size = keys.shape[1] // key_runs
    size = y.shape[1] // value_runs
    strips = (size + STRIP - 1) // STRIP
    tokens = last_row[0] + 1 if len(last_row) else len(y)
    state = work[worker, :key_size]
    for task in tasks:
        run = task // strips
        left = run * size + task % strips * STRIP
        own = slice(left, min(left + STRIP, (run + 1) * size))
        fill_block(y[:tokens, own], 0.0)
        if len(last_row):
            fill_block(state, 0.0)
            copy_block(state, carried[:, own])
        for head in range(run * heads // value_runs, (run + 1) * heads // value_runs):
            first = head * key_runs // heads * key_size
            given = readers[:, first:], keys[:, first:], values[:, own]
            _scan_strip(y[:tokens, own], state, given[0], given[1], given[2], g[:, head:], starts, step)
        if len(last_row):
            copy_block(carried[:, own], state[:, : own.stop - left])


@kernel
def scan_backward_fading(tasks: range, dg: Out, dy: In, y: In, dv: In, v: In, g: In, starts: Ints) -> None:
    """dg[t] is the effect of all that is written before t and read from t on."""
    size = v.shape[1] // g.shape[1]
    for head in tasks:
        own = slice(head * size, (head + 1) * size)
        crossing = 0.0
        for t in range(len(g) - 1, -1, -1):
            moved = splat(0.0)
            for j in range(0, size, WIDTH):
                read = load(y[:, own], t, j) * load(dy[:, own], t, j)
                moved = moved + read - load(v[:, own], t, j) * load(dv[:, own], t, j)
            crossing += sum_lanes(moved)
            if starts[t] == t or g[t, head] < FORGETTING:  # the rounding errors so far can go too
                crossing = 0.0
            dg[t, head] = crossing


def _scratch(_: Node, workers: int) -> list[Shape]:
    return [(workers, LARGEST_HEAD, STRIP)]


def _bind_scan(y: Array, *arguments: Array, runs: tuple[int, int], step: int, work: Array) -> Launch:
    value_runs = runs[1]
    tasks = value_runs * math.ceil(y.shape[1] / value_runs / STRIP)
    return scan.bind(y, *arguments, *runs, step, work, tasks=tasks)


@implements(recurrent.Scan, _scratch)
def _scan(node: Node[recurrent.Scan], y: Array, *arrays: Array) -> Launch:
    runs = node.op.groups, arrays[3].shape[1]
    return _bind_scan(y, y[:0], *arrays[:5], NO_INDICES, runs=runs, step=1, work=arrays[5])


@implements(recurrent.CachedScan, _scratch)
def _cached_scan(node: Node[recurrent.CachedScan], *arrays: Array) -> Launch:
    runs = node.op.groups, arrays[5].shape[1]
    return _bind_scan(*arrays[:6], NO_INDICES, arrays[6], runs=runs, step=1, work=arrays[7])


@implements(recurrent.ScanBackward, _scratch)
def _scan_backward(node: Node[recurrent.ScanBackward], *arrays: Array) -> Launch:
    dq, dk, dv, dg, dy, y, q, k, v, g, starts, work = arrays
    groups = node.op.groups
    heads = g.shape[1]
    common = g, starts, NO_INDICES
    return in_turn(
        [
            _bind_scan(dq, dq[:0], dy, v, k, *common, runs=(heads, groups), step=1, work=work),
            _bind_scan(dk, dq[:0], v, dy, q, *common, runs=(heads, groups), step=-1, work=work),
            _bind_scan(dv, dq[:0], k, q, dy, *common, runs=(groups, heads), step=-1, work=work),
            scan_backward_fading.bind(dg, dy, y, dv, v, g, starts, tasks=heads),
        ]
    )
