"""The GEMM on Hopper's wgmma and its copy engine. It takes the same products as mma.py.

A block stays on its multiprocessor and takes tile after tile. One thread asks the copy engine for slices of A
and B. Warpgroups, of four warps, multiply 64 rows each, straight from shared memory. Two barriers for each
stage say that it is full, and that it is free again. The engine reads zeros past a matrix's edges and does
not write there, so there are no bounds tests.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.arguments import Int32, Matrix, int32
from nbllm.backends.cuda.compiler import device, kernel
from nbllm.backends.cuda.driver.card import HOPPER, TENSOR_MAP_BYTES
from nbllm.backends.cuda.driver.memory import CardBuffer
from nbllm.backends.cuda.gemm.product import FORMS, Form, Product, form_name
from nbllm.backends.cuda.gemm.sums import (
    GROUP,
    count_tiles,
    fastest_tile,
    live_depth,
    live_rows,
    make_start_sums,
)
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import F16, F32
from nbllm.runtime.backend import Launch

DEPTH = 64
#: Shared memory holds boxes whose rows have 128 bytes. Chunk c of row r lies at c ^ (r & 7). This is 64 rows.
BOX = 8192
#: Each warp sends its results through two boxes of 16 rows.
RESULT_BOX = 2048
_wait_for_stores = ptx.waiting_for_stores(0)


class Tile(NamedTuple):
    rows: int
    columns: int
    stages: int
    speed: float


TILES = Tile(128, 256, 4, 1.0), Tile(128, 128, 6, 0.9), Tile(64, 128, 8, 0.75), Tile(64, 64, 8, 0.5)


@device
def _descriptor(address: int, along: bool, step: int) -> int:
    """Describes a slice at depth 16 × step: its address and the distance between boxes, both in 16 bytes."""
    return (address >> 4) + step * (2 if along else 128) + (BOX >> 4 << 16)


@device
def _load_slice(target: int, matrix: int, along: bool, side: int, start: int, at: int, barrier: int) -> None:
    if along:
        ptx.load_box(target, matrix, at, start, barrier)
    else:
        for box in range(side // 64):
            ptx.load_box(target + box * BOX, matrix, start + 64 * box, at, barrier)


@device
def _share_floats(target: int, sums: Any, box: int, is_f16: bool, lane: int) -> None:
    row = lane >> 2
    for j in range(4):
        place = target + 128 * row + 16 * ((2 * j + (lane >> 1 & 1)) ^ row) + 8 * (lane & 1)
        ptx.store_shared_two_floats(place, sums[4 * box + j, 0], sums[4 * box + j, 1])
        ptx.store_shared_two_floats(place + 1024, sums[4 * box + j, 2], sums[4 * box + j, 3])


@device
def _share_halves(target: int, sums: Any, box: int, is_f16: bool, lane: int) -> None:
    for j in range(4):
        block = 8 * box + 2 * j
        words = (
            ptx.pack_either(sums[block, 0], sums[block, 1], is_f16),
            ptx.pack_either(sums[block, 2], sums[block, 3], is_f16),
            ptx.pack_either(sums[block + 1, 0], sums[block + 1, 1], is_f16),
            ptx.pack_either(sums[block + 1, 2], sums[block + 1, 3], is_f16),
        )
        ptx.store_matrices(target + 128 * (lane & 15) + 16 * ((2 * j + (lane >> 4)) ^ (lane & 7)), words)


def _make_store(columns: int, box_columns: int, share: Any) -> Any:
    wait_for_box = ptx.waiting_for_stores(int(columns > box_columns))

    @device
    def store(c: int, is_f16: bool, top: int, left: int, sums: Any, area: int) -> None:
        """Stores a warp's 16 rows, a box at a time."""
        lane = ptx.lane_here() & 31
        for box in range(columns // box_columns):
            target = area + RESULT_BOX * (box & 1)
            if lane == 0:
                wait_for_box()
            ptx.sync_warp()
            share(target, sums, box, is_f16, lane)
            ptx.show_to_copy_engine()
            ptx.sync_warp()
            if lane == 0:
                ptx.store_box(target, c, left + box_columns * box, top)

    return store


def _make_kernel(form: Form, tile: Tile) -> kernel:
    rows, columns, stages, _ = tile
    transpose_a, b_along = form
    a_along = not transpose_a
    warps = rows // 16
    sums_shape = columns // 8, 4
    a_bytes = 2 * rows * DEPTH
    stage_bytes = 2 * (rows + columns) * DEPTH
    results_at = stages * stage_bytes
    full_at = results_at + warps * 2 * RESULT_BOX
    free_at = full_at + 8 * stages
    multiply = ptx.wgmma(columns, not a_along, not b_along)
    wait_for_sums = ptx.waiting_for_sums(columns)
    start_sums = make_start_sums(1, columns // 8)
    store_floats = _make_store(columns, 32, _share_floats)
    store_halves = _make_store(columns, 64, _share_halves)

    @device
    def corner(index: int, down: int, across: int) -> Any:
        first = ptx.divide(index, GROUP * across) * GROUP
        height = min(int32(GROUP), int32(down - first))
        rest = index - first * across
        column = ptx.divide(rest, height)
        return int32((first + rest - column * height) * rows), int32(column * columns)

    @device
    def advance(stage: int, phase: int) -> Any:
        return (int32(0), int32(phase ^ 1)) if stage == stages - 1 else (int32(stage + 1), phase)

    @device
    def fetch(a: int, b: int, down: int, across: int, k: int, live: int) -> None:
        shared = ptx.shared_start()
        index = int32(cuda.blockIdx.x)
        stage = phase = int32(0)
        ptx.acquire_tensor_map(a)
        ptx.acquire_tensor_map(b)
        while index < int32(down * across):
            top, left = corner(index, down, across)
            depth = live_depth(k, top, live, transpose_a)
            at = int32(0)
            while at < depth:
                target = shared + stage * stage_bytes
                full = shared + full_at + 8 * stage
                # This passes at once the first time round.
                ptx.wait_for_phase(shared + free_at + 8 * stage, phase ^ 1)
                ptx.arrive_and_expect_bytes(full, stage_bytes)
                _load_slice(target, a, a_along, rows, top, at, full)
                _load_slice(target + a_bytes, b, b_along, columns, left, at, full)
                stage, phase = advance(stage, phase)
                at = int32(at + DEPTH)
            index = int32(index + cuda.gridDim.x)

    @device
    def main_loop(sums: Any, depth: int, stage: int, phase: int, warp: int, lane: int) -> Any:
        """Multiplies one tile over its depth, and returns the next stage and its phase."""
        shared = ptx.shared_start()
        at = int32(0)
        previous = stage
        while True:
            ptx.wait_for_phase(shared + full_at + 8 * stage, phase)
            source = shared + stage * stage_bytes
            ptx.begin_products()
            for step in range(DEPTH // 16):
                of_a = _descriptor(source + (warp >> 2) * BOX, a_along, step)
                multiply(sums, of_a, _descriptor(source + a_bytes, b_along, step))
            ptx.commit_products()
            ptx.wait_for_older_products()  # so the tensor cores always have the next slice queued
            if (at > 0) & (lane == 0):
                ptx.arrive(shared + free_at + 8 * previous)
            previous = stage
            at = int32(at + DEPTH)
            stage, phase = advance(stage, phase)
            if at >= depth:
                break
        wait_for_sums(sums)
        if lane == 0:
            ptx.arrive(shared + free_at + 8 * previous)
        return stage, phase

    def wgmma(c: Matrix, addend: Matrix, maps: Matrix, live: Matrix, skipped: Int32, k: Int32) -> None:
        """`maps` has the tensor maps of c, a and b, through which they are written and read."""
        shared = ptx.shared_start()
        lane = cuda.threadIdx.x & 31
        warp = ptx.uniform(cuda.threadIdx.x >> 5)
        if cuda.threadIdx.x == 0:
            for each in range(stages):
                ptx.init_barrier(shared + full_at + 8 * each, 1)
                ptx.init_barrier(shared + free_at + 8 * each, warps)
            ptx.show_to_copy_engine()
        counted = ptx.uniform(live_rows(live, skipped))
        cuda.syncthreads()
        down = ptx.divide(c.rows + rows - 1, rows)
        across = ptx.divide(c.columns + columns - 1, columns)
        if warp == warps:
            if lane == 0:
                fetch(
                    maps.address + TENSOR_MAP_BYTES,
                    maps.address + 2 * TENSOR_MAP_BYTES,
                    down,
                    across,
                    k,
                    counted,
                )
            return

        sums = cuda.local.array(sums_shape, float32)
        area = shared + results_at + 2 * RESULT_BOX * warp
        index = int32(cuda.blockIdx.x)
        stage = phase = int32(0)
        if lane == 0:
            ptx.acquire_tensor_map(maps.address)
        while index < int32(down * across):
            top, left = corner(index, down, across)
            start_sums(sums, addend, top + 16 * warp, left, ptx.lane_here() & 31)
            depth = live_depth(k, top, counted, transpose_a)
            if depth > 0:
                stage, phase = main_loop(sums, depth, stage, phase, warp, lane)
            if c.dtype == F32:
                store_floats(maps.address, False, top + 16 * warp, left, sums, area)
            else:
                store_halves(maps.address, c.dtype == F16, top + 16 * warp, left, sums, area)
            index = int32(index + cuda.gridDim.x)
        if lane == 0:
            _wait_for_stores()  # shared memory must outlive them

    variant = f"_{rows}x{columns}{form_name(form)}"
    return kernel(wgmma, 32 * warps + 32, 1, variant, HOPPER, free_at + 8 * stages)


KERNELS = {(form, tile): _make_kernel(form, tile) for form in FORMS for tile in TILES}


def bind(product: Product) -> Launch:
    m, n, k = product.sizes
    card = product.c.card
    tile = fastest_tile(TILES, m, n, card.multiprocessors)
    maps = [
        product.c.tensor_map(16),
        product.a.tensor_map(64 if product.transpose_a else tile.rows),
        product.b.tensor_map(tile.columns if product.transpose_b else 64),
    ]
    on_card = CardBuffer(card).holding(np.stack(maps))  # Numba cannot pass them by value
    grid = (min(card.multiprocessors, count_tiles(tile, m, n)),)
    call = KERNELS[product.form, tile].bind(
        grid, product.c, product.addend, on_card, product.live, product.skipped, k
    )
    return call.touching([product.a, product.b], [product.c])
