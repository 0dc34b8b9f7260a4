"""The GEMM on mma.sync, for compute capability 8.0 and later: bf16 operands and float32 sums.

The operands may have any sizes, if their rows begin at chunks. The rows of the result must end with one too.
The main loop has no bounds tests. Rows past an edge are clamped once, beforehand, and their results are never
stored. The one slice of the depth that may be partial goes first, before the loop.
"""

from typing import Any, NamedTuple

from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import row_address
from nbllm.backends.cuda.arguments import Int32, Matrix, OutMatrix, View, int32, int64, uint32
from nbllm.backends.cuda.compiler import device, kernel, namespace
from nbllm.backends.cuda.driver.card import TENSOR_CORES
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.gemm.product import FORMS, Form, Product, form_name
from nbllm.backends.cuda.gemm.sums import (
    GROUP,
    add_products,
    fastest_tile,
    get4,
    live_depth,
    live_rows,
    make_start_sums,
    set4,
)
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import F16, F32
from nbllm.runtime.backend import Launch


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int
    warp_rows: int
    warp_columns: int
    #: The blocks that the registers of a multiprocessor must hold.
    blocks: int
    speed: float

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def stage_bytes(self) -> int:
        return 2 * (self.rows + self.columns) * self.depth


#: No tile has more than the 99 KiB of shared memory that an RTX card gives a block.
TILES = (
    Tile(256, 128, 32, 4, 64, 64, blocks=1, speed=1.0),
    Tile(128, 128, 64, 3, 64, 64, blocks=2, speed=0.9),
    Tile(64, 128, 64, 4, 32, 64, blocks=2, speed=0.7),
    Tile(64, 64, 64, 4, 32, 32, blocks=3, speed=0.5),
)
#: An expert has few rows.
EXPERT_TILE = TILES[2]


def _make_slices(along: bool, side: int, depth: int, threads: int, is_b: bool) -> Any:
    """Makes the functions that take a slice of A or B to shared memory, and from there to mma's registers.

    A slice of `side` × `depth` lies as it is stored, whether its rows run along the depth or not, and
    ldmatrix transposes where needed. Below, `start` is the tile's first row of A or column of B.
    """
    rows = side if along else depth
    chunks = (depth if along else side) // 8
    pitch = 16 * chunks
    rows_a_turn = threads // chunks
    turns = rows // rows_a_turn

    @device
    def place(row: int, chunk: int) -> int:
        """A chunk's offset in shared memory.

        The xor puts the same chunk of eight neighbouring rows in eight different groups of banks.
        """
        return pitch * row + 16 * (chunk ^ (row >> 1 & 3 if chunks == 4 else row & 7))

    @device
    def target(thread: int, turn: int) -> Any:
        """The offset of a thread's chunk in one turn. Most turns differ only by an immediate offset."""
        ahead = turn * rows_a_turn
        return ptx.opaque(place(thread // chunks + (ahead & 7), thread % chunks)) + pitch * (ahead & ~7)

    @device
    def find_sources(sources: Any, matrix: Matrix, start: int, thread: int) -> None:
        """Finds this thread's chunks of the first slice, as offsets that are clamped to the matrix."""
        for turn in range(turns):
            row = thread // chunks + turn * rows_a_turn
            chunk = thread % chunks
            if along:
                row = min(start + row, matrix.rows - 1)
            else:
                chunk = min((start >> 3) + chunk, (matrix.columns - 1) >> 3)
            sources[turn] = ptx.opaque(row * (matrix.pitch >> 4) + chunk)

    @device
    def copy(
        stage: int, matrix: Matrix, sources: Any, at: int, thread: int, wanted: bool, share: Any
    ) -> None:
        """Starts a `share`, as (number, count), of the copy of the whole slice at depth `at`."""
        first = matrix.address + int64(at) * (2 if along else matrix.pitch)
        for turn in range(turns):
            if turn * share[1] // turns == share[0]:
                ptx.copy_chunk_if(stage + target(thread, turn), first, sources[turn], wanted)

    @device
    def copy_tested(stage: int, matrix: Matrix, start: int, at: int, k: int, thread: int) -> None:
        """Starts the copy of any slice, with zeros past the edges."""
        top, left = (int32(start), int32(at)) if along else (int32(at), int32(start))
        height, width = (matrix.rows, int32(k)) if along else (int32(k), matrix.columns)
        column = int32(left + 8 * (thread % chunks))
        for turn in range(turns):
            row = int32(top + thread // chunks + turn * rows_a_turn)
            inside = (row < height) & (column < width)
            source = row_address(matrix, row) + 2 * column if inside else matrix.address
            size = min(int32(16), int32(2 * (width - column))) if inside else int32(0)
            ptx.copy_padded_chunk(stage + target(thread, turn), source, size)

    @device
    def fragment(stage: int, first: int, block: int, step: int, lane: int) -> Any:
        """Loads 16 × 16 block number `block`, from the warp's `first` row or column on, at depth 16 × step.

        mma wants A's four registers across first, and B's depth first. Any other order costs moves.
        """
        across = lane >> 4 if is_b else lane >> 3 & 1
        deep = lane >> 3 & 1 if is_b else lane >> 4
        if along:
            own = ptx.opaque(place(first + 8 * across + (lane & 7), deep) ^ 32 * step)
            return ptx.load_matrices(stage + own + 16 * pitch * block)
        own = ptx.opaque(place(8 * deep + (lane & 7), (first >> 3) + across) ^ 32 * block)
        return ptx.load_transposed(stage + own + 16 * pitch * step)

    return namespace(
        TURNS=turns, find_sources=find_sources, copy=copy, copy_tested=copy_tested, fragment=fragment
    )


def _make_store(tile: Tile) -> Any:
    bands = tile.warp_rows // 16
    across = tile.warp_columns // 8
    pitch = 16 * across + 16  # padded against bank conflicts

    @device
    def store_floats(c: OutMatrix, top: int, left: int, sums: Any, lane: int) -> None:
        for half in range(2 * bands):
            row = int32(top + 8 * half + (lane >> 2))
            column = int32(left + 2 * (lane & 3))
            start = row_address(c, row) + 4 * column
            for j in range(across):
                block = (half >> 1) * across + j
                if (row < c.rows) & (int32(column + 8 * j) < c.columns):
                    ptx.store_two_floats(
                        start + 32 * j, sums[block, 2 * (half & 1)], sums[block, 2 * (half & 1) + 1]
                    )

    @device
    def store_halves(c: OutMatrix, top: int, left: int, sums: Any, area: int, lane: int) -> None:
        """Stores the sums as 16-bit floats.

        They pass through the warp's `area` of shared memory, to be stored 16 bytes at a time.
        """
        is_f16 = c.dtype == F16
        for block in range(bands * across):
            place = area + pitch * (lane >> 2) + 4 * (lane & 3)
            place += pitch * 16 * (block // across) + 16 * (block % across)
            ptx.store_shared_word(place, ptx.pack_either(sums[block, 0], sums[block, 1], is_f16))
            ptx.store_shared_word(place + 8 * pitch, ptx.pack_either(sums[block, 2], sums[block, 3], is_f16))
        ptx.sync_warp()
        for turn in range(bands * across // 2):
            row = turn * (32 // across) + lane // across
            chunk = lane % across
            words = ptx.load_shared_words(area + pitch * row + 16 * chunk)
            if (int32(top + row) < c.rows) & (int32(left + 8 * chunk) < c.columns):
                ptx.store_words(row_address(c, top + row) + 2 * (left + 8 * chunk), words)

    @device
    def store(c: OutMatrix, top: int, left: int, sums: Any, thread: int) -> None:
        if c.dtype == F32:
            store_floats(c, top, left, sums, thread & 31)
        else:
            ptx.wait_for_all_copies()
            cuda.syncthreads()
            area = ptx.shared_start() + (thread >> 5) * 16 * bands * pitch
            store_halves(c, top, left, sums, area, thread & 31)

    return store


def _make_main_loop(form: Form, tile: Tile) -> Any:
    depth = tile.depth
    stages = tile.stages
    stage_bytes = tile.stage_bytes
    bands = tile.warp_rows // 16
    pairs = tile.warp_columns // 16
    steps = depth // 16
    a_bytes = 2 * tile.rows * depth
    a_shape = 2 * bands, 4
    b_shape = 2 * pairs, 4
    of_a = _make_slices(not form[0], tile.rows, depth, tile.threads, is_b=False)
    of_b = _make_slices(form[1], tile.columns, depth, tile.threads, is_b=True)
    a_turns = of_a.TURNS
    b_turns = of_b.TURNS
    wait_for_oldest = ptx.waiting_for_copies(stages - 2)

    @device
    def load_fragments(a: Any, b: Any, stage: int, step: int, y: int, x: int, lane: int) -> None:
        """Loads one step's fragments. Even and odd steps use different halves of a and b."""
        for band in range(bands):
            set4(a, (step & 1) * bands + band, of_a.fragment(stage, y, band, step, lane))
        for pair in range(pairs):
            set4(b, (step & 1) * pairs + pair, of_b.fragment(stage + a_bytes, x, pair, step, lane))

    @device
    def multiply(sums: Any, a: Any, b: Any, step: int) -> None:
        for band in range(bands):
            left = get4(a, (step & 1) * bands + band)
            for pair in range(pairs):
                add_products(sums, 2 * (band * pairs + pair), left, get4(b, (step & 1) * pairs + pair))

    @device
    def main_loop(
        sums: Any, a: Matrix, b: Matrix, top: int, left: int, k: int, y: int, x: int, thread: int
    ) -> None:
        """Adds the product to the sums of the warp that lies at (y, x) in the tile."""
        lane = thread & 31
        shared = ptx.shared_start()
        a_sources = cuda.local.array(a_turns, uint32)
        b_sources = cuda.local.array(b_turns, uint32)
        a_parts = cuda.local.array(a_shape, int32)
        b_parts = cuda.local.array(b_shape, int32)
        of_a.find_sources(a_sources, a, top, thread)
        of_b.find_sources(b_sources, b, left, thread)

        last = int32((k - 1) & -depth)  # where the slice that may be partial starts
        of_a.copy_tested(shared, a, top, last, k, thread)
        of_b.copy_tested(shared + a_bytes, b, left, last, k, thread)
        ptx.commit_copies()
        for ahead in range(stages - 2):
            at = int32(ahead * depth)
            stage = shared + (ahead + 1) * stage_bytes
            of_a.copy(stage, a, a_sources, at, thread, at < last, (0, 1))
            of_b.copy(stage + a_bytes, b, b_sources, at, thread, at < last, (0, 1))
            ptx.commit_copies()
        wait_for_oldest()
        cuda.syncthreads()
        reading = int32(shared)
        filling = int32(shared + (stages - 1) * stage_bytes)
        load_fragments(a_parts, b_parts, reading, 0, y, x, lane)

        at = int32((stages - 2) * depth)  # of the slice being fetched
        while True:
            for step in range(steps):
                if step < steps - 1:
                    load_fragments(a_parts, b_parts, reading, step + 1, y, x, lane)
                of_a.copy(filling, a, a_sources, at, thread, at < last, (step, steps - 1))
                of_b.copy(filling + a_bytes, b, b_sources, at, thread, at < last, (step, steps - 1))
                if step == steps - 1:  # the slice's last fragments are in registers, so its stage is free
                    ptx.commit_copies()
                    wait_for_oldest()
                    cuda.syncthreads()
                    filling = reading
                    reading = int32(reading + stage_bytes)
                    reading = int32(shared) if reading == int32(shared + stages * stage_bytes) else reading
                    load_fragments(a_parts, b_parts, reading, 0, y, x, lane)
                multiply(sums, a_parts, b_parts, step)
            at = int32(at + depth)
            if at > int32(last + (stages - 2) * depth):
                break

    return main_loop


def _make_tile_product(form: Form, tile: Tile) -> Any:
    threads = tile.threads
    warp_rows = tile.warp_rows
    warp_columns = tile.warp_columns
    warps_across = tile.columns // warp_columns
    sums_shape = warp_rows * warp_columns // 128, 4
    start_sums = make_start_sums(warp_rows // 16, warp_columns // 8)
    main_loop = _make_main_loop(form, tile)
    store = _make_store(tile)

    @device
    def tile_product(c: OutMatrix, addend: Matrix, a: Matrix, b: Matrix, top: int, left: int, k: int) -> None:
        thread = int64(cuda.threadIdx.x) & (threads - 1)  # the mask tells the compiler the range
        y = (thread >> 5) // warps_across * warp_rows
        x = (thread >> 5) % warps_across * warp_columns
        sums = cuda.local.array(sums_shape, float32)
        start_sums(sums, addend, top + y, left + x, thread & 31)
        if k > 0:
            main_loop(sums, a, b, top, left, k, y, x, thread)
        store(c, top + y, left + x, sums, thread)

    return tile_product


def _as_kernel(function: Any, form: Form, tile: Tile) -> kernel:
    variant = f"_{tile.rows}x{tile.columns}{form_name(form)}"
    return kernel(function, tile.threads, tile.blocks, variant, TENSOR_CORES, tile.stages * tile.stage_bytes)


def _make_kernel(form: Form, tile: Tile) -> kernel:
    tile_product = _make_tile_product(form, tile)
    rows = tile.rows
    columns = tile.columns
    transpose_a = form[0]

    def mma(
        c: OutMatrix, addend: Matrix, a: Matrix, b: Matrix, live: Matrix, skipped: Int32, k: Int32
    ) -> None:
        """The grid is (GROUP, columns of tiles, groups), and blocks start in that order."""
        top = (cuda.blockIdx.z * GROUP + cuda.blockIdx.x) * rows
        if top < c.rows:
            depth = live_depth(k, top, live_rows(live, skipped), transpose_a)
            tile_product(c, addend, a, b, top, cuda.blockIdx.y * columns, depth)

    return _as_kernel(mma, form, tile)


@device
def _rows_of(matrix: Matrix, first: int, count: int) -> View:
    rows = int32(count) if matrix.rows else int32(0)
    return View(row_address(matrix, first), matrix.pitch, rows, matrix.columns, matrix.dtype)


def _make_expert_kernel(form: Form) -> kernel:
    tile_product = _make_tile_product(form, EXPERT_TILE)
    rows = EXPERT_TILE.rows
    columns = EXPERT_TILE.columns
    transpose_a = form[0]

    def expert_mma(
        c: OutMatrix, addend: Matrix, a: Matrix, b: Matrix, bounds: Matrix, weight_rows: Int32
    ) -> None:
        """The grid is (rows of tiles, columns of tiles, experts). The weights are b, or else c."""
        expert = cuda.blockIdx.z
        first = ptx.read_word(bounds.address + 4 * expert)
        routes = first, int32(ptx.read_word(bounds.address + 4 * expert + 4) - first)
        weights = int32(expert * weight_rows), weight_rows
        in_c, in_b = (weights, routes) if transpose_a else (routes, weights)
        top = cuda.blockIdx.x * rows
        if top < in_c[1]:
            tile_product(
                _rows_of(c, in_c[0], in_c[1]),
                _rows_of(addend, in_c[0], in_c[1]),
                _rows_of(a, routes[0], routes[1]),
                _rows_of(b, in_b[0], in_b[1]),
                top,
                cuda.blockIdx.y * columns,
                routes[1] if transpose_a else a.columns,
            )

    return _as_kernel(expert_mma, form, EXPERT_TILE)


KERNELS = {(form, tile): _make_kernel(form, tile) for form in FORMS for tile in TILES}
EXPERT_KERNELS = {form: _make_expert_kernel(form) for form in FORMS}


def bind(product: Product) -> Launch:
    m, n, k = product.sizes
    tile = fastest_tile(TILES, m, n, product.c.card.multiprocessors)
    grid = GROUP, -(-n // tile.columns), -(-m // (tile.rows * GROUP))
    matrices = product.c, product.addend, product.a, product.b
    return KERNELS[product.form, tile].bind(grid, *matrices, product.live, product.skipped, k)


def bind_experts(product: Product, bounds: CardArray) -> Launch:
    experts = bounds.columns - 1
    weights = product.c if product.transpose_a else product.b
    grid = -(-product.longest // EXPERT_TILE.rows), -(-product.c.columns // EXPERT_TILE.columns), experts
    matrices = product.c, product.addend, product.a, product.b
    return EXPERT_KERNELS[product.form].bind(grid, *matrices, bounds, weights.rows // experts)
