"""The two kernels whose blocks own queries. Their grid is (heads of a group, KV heads, tiles of queries)."""

from typing import Any

from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import row_address
from nbllm.backends.cuda.arguments import Int32, Matrix, OutMatrix, int32, int64
from nbllm.backends.cuda.compiler import device, hardware, kernel
from nbllm.backends.cuda.gemm.sums import clear
from nbllm.backends.cuda.ops.flash.parts import (
    HIDDEN,
    NEVER,
    ROWS,
    THREADS,
    Tile,
    apply_cap,
    as_kernel,
    entry,
    make_parts,
    slope_of_cap,
)
from nbllm.backends.cuda.reductions import LN_2, LOG2_E, LOWEST, ONE, ZERO, lanes_sum
from nbllm.backends.cuda.toolkit import cuda

#: Each query's `starts`, `prefix_starts` and `prefix_stops`.
Ranges = tuple[Matrix, Matrix, Matrix]


@device
def _place() -> tuple[Any, Any, Any]:
    """The thread, and the block's head and first query. The last queries have most keys, so they go first."""
    thread = int64(cuda.threadIdx.x) & (THREADS - 1)
    head = cuda.blockIdx.y * cuda.gridDim.x + cuda.blockIdx.x
    return thread, head, int32((cuda.gridDim.z - 1 - cuda.blockIdx.z) * ROWS)


@device
def _keys_of(ranges: Ranges, query: int, of_prefix: bool) -> tuple[Any, Any]:
    """The first and the last key that a query sees, of its prefix or of its own sample."""
    starts, prefix_starts, prefix_stops = ranges
    if of_prefix:
        return entry(prefix_starts, query), int32(entry(prefix_stops, query) - 1)
    return entry(starts, query), min(int32(query), int32(starts.columns - 1))


@device
def _prefix_keys(ranges: Ranges, top: int, lane: int) -> tuple[Any, Any]:
    """The start and the stop of the keys in the prefixes of a block's queries."""
    start = int32(NEVER)
    stop = int32(0)
    for turn in range(ROWS // 32):
        low, high = _keys_of(ranges, top + 32 * turn + lane, True)
        start = min(start, low) if low <= high else start
        stop = max(stop, int32(high + 1)) if low <= high else stop
    return ptx.warp_min(start), ptx.warp_max(stop)


@device
def _mask(scores: Any, lows: Any, highs: Any, first: int, lane: int) -> None:
    """Hides the keys outside each half's range from low to high. Column 0 of the scores is key `first`."""
    column = first + 2 * (lane & 3)
    for half in range(2):
        low = ptx.opaque(lows[half] - column)
        high = ptx.opaque(highs[half] - column)
        for j in range(2 * len(scores)):
            e = 2 * half + (j & 1)
            offset = 8 * (j >> 1) + (j & 1)
            scores[j >> 1, e] = HIDDEN if (offset < low) | (offset > high) else scores[j >> 1, e]


def _make_walk(tile: Tile, parts: Any, is_capped: bool, begin: Any, step: Any) -> Any:
    """Makes the loop over the keys that a block's queries see.

    `begin(state, lane)` runs once the own rows have come. `step(state, scores, keys, lane)` gets each tile's
    masked scores, and the place of its keys in shared memory. Their values follow a stage's keys.
    """
    streamed = tile.streamed
    width = tile.width
    pitch = 2 * tile.size
    keys_bytes = streamed * pitch
    own_shape = parts.OWN
    scores_shape = parts.SCORES

    @device
    def fetch(stage: int, k: Matrix, v: Matrix, sources: Any, at: int, thread: int) -> None:
        parts.copy_streamed(stage, k, sources[0], at, streamed, thread)
        parts.copy_streamed(stage + keys_bytes, v, sources[1], at, streamed, thread)

    @device
    def walk(state: Any, q: Matrix, k: Matrix, v: Matrix, ranges: Ranges, size: int, limit: float) -> None:
        """Streams the keys past the block's queries, which lie after the two stages in shared memory."""
        thread, head, top = _place()
        lane = thread & 31
        shared = ptx.shared_start()
        mine = int32(top + 16 * (thread >> 5))
        area = shared + 4 * keys_bytes + 16 * pitch * (thread >> 5)
        own = cuda.local.array(own_shape, int32)
        scores = cuda.local.array(scores_shape, float32)
        lows = cuda.local.array(2, int32)
        highs = cuda.local.array(2, int32)
        parts.copy_own(shared + 4 * keys_bytes, q, head, size, top, thread)
        kv_head = cuda.blockIdx.y
        sources = parts.source_of(k, kv_head, size, thread), parts.source_of(v, kv_head, size, thread)
        at = entry(ranges[0], top)
        end = min(int32(top + ROWS), q.rows)
        prefix = _prefix_keys(ranges, top, lane)
        of_prefix = False
        while at < end:
            stage = int32(0)
            fetch(shared, k, v, sources, at, thread)
            ptx.commit_copies()
            for half in range(2):
                lows[half], highs[half] = _keys_of(ranges, mine + 8 * half + (lane >> 2), of_prefix)
            latest_low = ptx.warp_max(max(lows[0], lows[1]))
            earliest_high = ptx.warp_min(min(highs[0], highs[1]))
            latest_high = ptx.warp_max(max(highs[0], highs[1]))
            ptx.wait_for_all_copies()
            cuda.syncthreads()
            parts.load_own(own, area, lane)
            begin(state, lane)
            while at < end:
                following = int32(at + streamed)
                if following < end:
                    fetch(shared + (stage ^ 2 * keys_bytes), k, v, sources, following, thread)
                ptx.commit_copies()
                for part in range(streamed // width):
                    first = int32(at + part * width)
                    keys = shared + stage + part * width * pitch
                    if first <= latest_high:
                        parts.dots(scores, own, area, keys, lane)
                        if is_capped:
                            apply_cap(scores, limit)
                        if (first < latest_low) | (int32(first + width - 1) > earliest_high):
                            _mask(scores, lows, highs, first, lane)
                        step(state, scores, keys, lane)
                ptx.wait_for_all_copies()
                cuda.syncthreads()
                at = following
                stage = int32(stage ^ 2 * keys_bytes)
            if not of_prefix:
                at, end = prefix
                of_prefix = True

    return walk


@device
def _online_softmax(scores: Any, sums: Any, tops: Any, totals: Any, scale: float) -> None:
    """The online softmax: the scores become weights, and what was summed so far shrinks to match."""
    for half in range(2):
        e = 2 * half
        top = tops[half]
        for i in range(len(scores)):
            top = ptx.maximum(top, ptx.maximum(scores[i, e], scores[i, e + 1]))
        top = ptx.maximum(top, hardware.shuffle_xor(top, 1))
        top = ptx.maximum(top, hardware.shuffle_xor(top, 2))
        shrink = ptx.exp2((tops[half] - top) * scale)
        total = totals[half] * shrink
        shift = -top * scale
        tops[half] = top
        for i in range(len(scores)):
            scores[i, e] = ptx.exp2(hardware.fma(scores[i, e], scale, shift))
            scores[i, e + 1] = ptx.exp2(hardware.fma(scores[i, e + 1], scale, shift))
            total += scores[i, e] + scores[i, e + 1]
        totals[half] = total  # this lane's share: the lanes are added once, at the end
        for i in range(len(sums)):
            sums[i, e] *= shrink
            sums[i, e + 1] *= shrink


def make_forward(tile: Tile, is_capped: bool) -> kernel:
    parts = make_parts(tile)
    pitch = 2 * tile.size
    keys_bytes = tile.streamed * pitch
    sums_shape = parts.SUMS

    @device
    def begin(state: Any, lane: int) -> None:
        pass

    @device
    def step(state: Any, scores: Any, keys: int, lane: int) -> None:
        sums, tops, totals, scale = state
        _online_softmax(scores, sums, tops, totals, scale)
        parts.add_weighted(sums, scores, keys + keys_bytes, lane)

    walk = _make_walk(tile, parts, is_capped, begin, step)

    def flash_forward(
        y: OutMatrix,
        logsumexp: OutMatrix,
        q: Matrix,
        k: Matrix,
        v: Matrix,
        starts: Matrix,
        prefix_starts: Matrix,
        prefix_stops: Matrix,
        sinks: Matrix,
        size: Int32,
        scale: float,
        limit: float,
    ) -> None:
        """`limit` is the cap on scores that are not scaled yet."""
        thread, head, top = _place()
        lane = thread & 31
        sums = cuda.local.array(sums_shape, float32)
        tops = cuda.local.array(2, float32)
        totals = cuda.local.array(2, float32)
        clear(sums)
        tops[0] = tops[1] = (
            ptx.read_float(sinks.address + 4 * head) * ptx.reciprocal(scale) if sinks.rows else LOWEST
        )
        totals[0] = totals[1] = ONE if sinks.rows and lane & 3 == 0 else ZERO
        walk(
            (sums, tops, totals, scale * LOG2_E), q, k, v, (starts, prefix_starts, prefix_stops), size, limit
        )
        mine = top + 16 * (thread >> 5)
        for half in range(2):
            total = lanes_sum(totals[half], 4)
            query = mine + 8 * half + (lane >> 2)
            if (lane & 3 == 0) & (query < y.rows):
                ptx.store_float(
                    row_address(logsumexp, head) + 4 * query, tops[half] * scale + LN_2 * ptx.log2(total)
                )
            for i in range(len(sums)):
                sums[i, 2 * half] *= ptx.reciprocal(total)
                sums[i, 2 * half + 1] *= ptx.reciprocal(total)
        area = ptx.shared_start() + 4 * keys_bytes + 16 * pitch * (thread >> 5)
        parts.store_rows(y, head * size, size, mine, sums, ONE, area, lane)

    return as_kernel(flash_forward, tile, is_capped, 4 * keys_bytes + ROWS * pitch)


def make_backward_queries(tile: Tile, is_capped: bool) -> kernel:
    parts = make_parts(tile)
    pitch = 2 * tile.size
    keys_bytes = tile.streamed * pitch
    dy_at = 4 * keys_bytes + ROWS * pitch
    own_shape = parts.OWN
    scores_shape = parts.SCORES
    sums_shape = parts.SUMS

    @device
    def begin(state: Any, lane: int) -> None:
        parts.load_own(state[1], state[2], lane)

    @device
    def step(state: Any, scores: Any, keys: int, lane: int) -> None:
        sums, own_dy, area, logs, deltas, scale, limit = state
        dscores = cuda.local.array(scores_shape, float32)
        parts.dots(dscores, own_dy, area, keys + keys_bytes, lane)
        for i in range(len(scores)):
            for e in range(4):
                weight = ptx.exp2(hardware.fma(scores[i, e], scale, -logs[e >> 1]))
                dscores[i, e] = weight * (dscores[i, e] - deltas[e >> 1])
                if is_capped:
                    dscores[i, e] *= slope_of_cap(scores[i, e], limit)
        parts.add_weighted(sums, dscores, keys, lane)

    walk = _make_walk(tile, parts, is_capped, begin, step)

    def flash_backward_queries(
        dq: OutMatrix,
        dy: Matrix,
        q: Matrix,
        k: Matrix,
        v: Matrix,
        logs: Matrix,
        delta: Matrix,
        starts: Matrix,
        prefix_starts: Matrix,
        prefix_stops: Matrix,
        size: Int32,
        scale: float,
        limit: float,
    ) -> None:
        thread, head, top = _place()
        lane = thread & 31
        mine = top + 16 * (thread >> 5)
        area = ptx.shared_start() + dy_at + 16 * pitch * (thread >> 5)
        sums = cuda.local.array(sums_shape, float32)
        own_dy = cuda.local.array(own_shape, int32)
        own_logs = cuda.local.array(2, float32)
        deltas = cuda.local.array(2, float32)
        parts.copy_own(ptx.shared_start() + dy_at, dy, head, size, top, thread)
        for half in range(2):
            query = min(mine + 8 * half + (lane >> 2), q.rows - 1)
            own_logs[half] = ptx.read_float(row_address(logs, head) + 4 * query)
            deltas[half] = ptx.read_float(row_address(delta, head) + 4 * query)
        clear(sums)
        state = sums, own_dy, area, own_logs, deltas, scale * LOG2_E, limit
        walk(state, q, k, v, (starts, prefix_starts, prefix_stops), size, limit)
        parts.store_rows(dq, head * size, size, mine, sums, scale, area, lane)

    return as_kernel(flash_backward_queries, tile, is_capped, dy_at + ROWS * pitch)
