"""The kernel whose blocks own keys. Its scores are transposed: a row is a key, and a column a query.

Beside its rows of q and dy, a stage has four numbers for each query: its log-sum-exp in base 2, its delta,
and the start and the stop of the keys that it sees in this pass. The first two of a pair of queries share a
chunk, and so do the other two.
"""

from typing import Any

from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.arguments import Int32, Matrix, OutMatrix, int32, int64
from nbllm.backends.cuda.compiler import device, hardware, kernel
from nbllm.backends.cuda.driver.card import WARP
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
from nbllm.backends.cuda.reductions import LOG2_E, ONE
from nbllm.backends.cuda.toolkit import cuda


@device
def _queries_end(starts: Matrix, top: int, lane: int) -> Any:
    """Finds the query from which on the `starts` lie after a block's keys.

    No start ever decreases, so a lane need only look at the first of a run of ROWS queries.
    """
    end = int32(0)
    for first in range(top + ROWS * lane, starts.columns, ROWS * WARP):
        end = int32(min(first + ROWS, starts.columns)) if entry(starts, first) < top + ROWS else end
    return ptx.warp_max(end)


@device
def _prefix_queries(starts: Matrix, prefix_starts: Matrix, prefix_stops: Matrix, top: int, lane: int) -> Any:
    """The range of the queries that have any of a block's keys in their prefix."""
    later = int32(NEVER)  # a prefix lies before its sample, so only a sample that starts later can matter
    for first in range(top + ROWS * lane, starts.columns, ROWS * WARP):
        later = min(later, int32(first)) if entry(starts, first + ROWS - 1) > top else later
    earliest = int32(NEVER)
    latest = int32(-1)
    for query in range(ptx.warp_min(later) + lane, _queries_end(prefix_starts, top, lane), WARP):
        if max(entry(prefix_starts, query), top) < min(entry(prefix_stops, query), top + ROWS):
            earliest = min(earliest, int32(query))
            latest = int32(query)
    return ptx.warp_min(earliest), int32(ptx.warp_max(latest) + 1)


def make_backward_keys(tile: Tile, is_capped: bool) -> kernel:
    parts = make_parts(tile)
    streamed = tile.streamed
    width = tile.width
    pitch = 2 * tile.size
    summed = tile.size // tile.sharers
    rows_bytes = streamed * pitch
    numbers_bytes = 4 * streamed
    stage_bytes = 2 * rows_bytes + 4 * numbers_bytes
    own_shape = parts.OWN
    scores_shape = parts.SCORES
    sums_shape = parts.SUMS

    @device
    def fetch(
        stage: int, q: Matrix, dy: Matrix, sources: Any, head: int, size: int, at: int, thread: int
    ) -> None:
        """Starts to copy a stage's rows and numbers.

        `sources` has this thread's addresses in q, dy and two of the four kinds of numbers. A number whose
        address is zero is computed instead.
        """
        of_q, of_dy, of_statistic, statistic_pitch, of_bound = sources
        offset = 2 * int64(int32(head * size))
        parts.copy_streamed(stage, q, of_q + offset, at, streamed, thread)
        parts.copy_streamed(stage + rows_bytes, dy, of_dy + offset, at, streamed, thread)
        if thread < 2 * streamed:
            query = int32(at + thread % streamed)
            token = min(query, int32(q.rows - 1))
            target = (
                stage
                + 2 * rows_bytes
                + 8 * (thread % streamed & -2)
                + 4 * (thread & 1)
                + 8 * (thread // streamed)
            )
            ptx.copy_word(target, of_statistic + int64(head) * statistic_pitch + 4 * token)
            if (of_bound != 0) & (query == token):
                ptx.copy_word(target + 2 * numbers_bytes, of_bound + 4 * token)
            else:
                ptx.store_shared_word(target + 2 * numbers_bytes, query + 1 if query == token else 0)

    @device
    def mask(scores: Any, numbers: int, key: int, lane: int) -> None:
        """Hides the scores of the keys that a query does not see. `key` is that of the lane's first half."""
        for j in range(width // 8):
            bounds = ptx.load_shared_words(numbers + 2 * numbers_bytes + 64 * j + 16 * (lane & 3))
            for e in range(4):
                own = int32(key + 8 * (e >> 1))
                scores[j, e] = (
                    HIDDEN if (own < bounds[e & 1]) | (own >= bounds[2 + (e & 1)]) else scores[j, e]
                )

    @device
    def softmax_backward(
        scores: Any, dscores: Any, numbers: int, scale: Any, limit: float, lane: int
    ) -> None:
        for j in range(width // 8):
            statistics = ptx.load_shared_floats(numbers + 64 * j + 16 * (lane & 3))
            for e in range(4):
                weight = ptx.exp2(hardware.fma(scores[j, e], scale, -statistics[e & 1]))
                dscores[j, e] = weight * (dscores[j, e] - statistics[2 + (e & 1)])
                if is_capped:
                    dscores[j, e] *= slope_of_cap(scores[j, e], limit)
                scores[j, e] = weight

    def flash_backward_keys(
        dk: OutMatrix,
        dv: OutMatrix,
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
        """The grid is (KV heads, tiles of keys, sharers of the columns)."""
        thread = int64(cuda.threadIdx.x) & (THREADS - 1)
        lane = thread & 31
        shared = ptx.shared_start()
        kv_head = cuda.blockIdx.x
        top = int32(cuda.blockIdx.y * ROWS)
        left = cuda.blockIdx.z * summed if summed * 2 < pitch else 0
        mine = int32(top + 16 * (thread >> 5))
        k_area = shared + 2 * stage_bytes + 16 * pitch * (thread >> 5)
        v_area = k_area + ROWS * pitch
        group = ptx.divide(q.columns, k.columns)
        own_k = cuda.local.array(own_shape, int32)
        own_v = cuda.local.array(own_shape, int32)
        scores = cuda.local.array(scores_shape, float32)
        dscores = cuda.local.array(scores_shape, float32)
        k_sums = cuda.local.array(sums_shape, float32)
        v_sums = cuda.local.array(sums_shape, float32)
        parts.copy_own(shared + 2 * stage_bytes, k, kv_head, size, top, thread)
        parts.copy_own(shared + 2 * stage_bytes + ROWS * pitch, v, kv_head, size, top, thread)
        clear(k_sums)
        clear(v_sums)
        of_rows = parts.source_of(q, 0, size, thread), parts.source_of(dy, 0, size, thread)
        of_statistic = logs.address if thread < streamed else delta.address
        of_bound = starts.address if thread < streamed else 0
        start = top
        end = _queries_end(starts, top, lane)
        unmasked_from = int32(mine + 15)

        while start < end:
            sources = of_rows[0], of_rows[1], of_statistic, delta.pitch, of_bound
            head = int32(kv_head * group)
            last_head = int32(head + group - 1)
            at = start
            stage = int32(0)
            fetch(shared, q, dy, sources, head, size, at, thread)
            ptx.commit_copies()
            ptx.wait_for_all_copies()
            cuda.syncthreads()
            parts.load_own(own_k, k_area, lane)
            parts.load_own(own_v, v_area, lane)
            while head <= last_head:
                following = int32(at + streamed)
                if following >= end:
                    following = start
                    head = int32(head + 1)
                if head <= last_head:
                    fetch(shared + (stage ^ stage_bytes), q, dy, sources, head, size, following, thread)
                ptx.commit_copies()
                for part in range(streamed // width):
                    first = int32(at + part * width)
                    rows = shared + stage + part * width * pitch
                    numbers = shared + stage + 2 * rows_bytes + 8 * part * width
                    if int32(first + width) > mine:
                        latest_start = ptx.load_shared_word(numbers + 2 * numbers_bytes + 8 * width - 12)
                        parts.dots(scores, own_k, k_area, rows, lane)
                        if is_capped:
                            apply_cap(scores, limit)
                        if (first < unmasked_from) | (latest_start > mine) | (int32(first + width) > q.rows):
                            mask(scores, numbers, mine + (lane >> 2), lane)
                        parts.dots(dscores, own_v, v_area, rows + rows_bytes, lane)
                        softmax_backward(scores, dscores, numbers, scale * LOG2_E, limit, lane)
                        parts.add_weighted(v_sums, scores, rows + rows_bytes + 2 * left, lane)
                        parts.add_weighted(k_sums, dscores, rows + 2 * left, lane)
                ptx.wait_for_all_copies()
                cuda.syncthreads()
                at = following
                stage = int32(stage ^ stage_bytes)
            if unmasked_from == NEVER:
                break
            start, end = _prefix_queries(starts, prefix_starts, prefix_stops, top, lane)
            unmasked_from = int32(NEVER)
            of_bound = prefix_starts.address if thread < streamed else prefix_stops.address
        parts.store_rows(dk, kv_head * size + left, size - left, mine, k_sums, scale, k_area, lane)
        parts.store_rows(dv, kv_head * size + left, size - left, mine, v_sums, ONE, v_area, lane)

    return as_kernel(flash_backward_keys, tile, is_capped, 2 * stage_bytes + 2 * ROWS * pitch)
