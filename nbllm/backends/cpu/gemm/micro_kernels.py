"""The table of the GEMM's micro-kernels, and the choice among them. See docs/internals/products.md.

The bf16 and int8 micro-kernels share one multiply, whose innermost loops come from a format and an
instruction.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba import types
from numba.core import cgutils

from nbllm.backends.cpu.compiler import by_address, subroutine, variant
from nbllm.backends.cpu.gemm import instructions
from nbllm.backends.cpu.gemm.bfloat16 import BFLOAT16_PAIRS
from nbllm.backends.cpu.gemm.instructions import Instruction
from nbllm.backends.cpu.gemm.int8 import SIGNED_BYTES, SMALL_BYTES, UNSIGNED_BYTES
from nbllm.backends.cpu.gemm.packing import (
    BLOCK_WORDS,
    PACKED_WORDS,
    PANEL,
    WORD_BLOCK,
    Format,
    converting_packers,
    pack_float_a,
    pack_float_b,
)
from nbllm.backends.cpu.gemm.register_tile import Operands, RegisterTile
from nbllm.backends.cpu.gemm.tile import LINE, TILE_ROWS, multiply
from nbllm.backends.cpu.partition import block_size
from nbllm.backends.cpu.simd.primitives import FLOAT, INT64, VECTOR, MatrixValue, primitive
from nbllm.backends.cpu.simd.vector import Builder, Value, load, prefetch, prefetch_line, store
from nbllm.backends.cpu.simd.weights import PAIR
from nbllm.backends.cpu.target import FEATURES, PROCESSOR, WIDTH
from nbllm.backends.signatures import In, Out
from nbllm.runtime.precision import Products

#: The designs whose bf16 instruction outruns their float32 one. On a Xeon or an Apple core it is slower.
FAST_AT_BF16 = ("znver", "neoverse-v", "neoverse-n2", "neoverse-n3", "grace")
#: The cache lines in a row of the tile.
LINES = max(1, WIDTH // LINE)

# Each variant of `_multiply` has its own values of these.
ROWS = 0
sum_tile: Any = None


@subroutine
def _multiply_floats(c: Out, a: In, b: In, addend: In, add: bool, ahead: In) -> None:
    multiply(c, a, b, addend, add)


def _multiply(c: Out, a: In, b: In, addend: In, add: bool, ahead: In) -> None:
    """Multiplies packed operands, as `tile.multiply` does float32.

    `a` has the shape that it had before it was packed. At the bottom edge a tile reads the rows that follow
    in the scratch space, and their sums are dropped. The tiles share the fetching of `ahead`.
    """
    m = len(a)
    tiles = (c.shape[1] + WIDTH - 1) // WIDTH * ((m + ROWS - 1) // ROWS)
    each = (len(ahead) + tiles - 1) // max(1, tiles)
    addend_is_apart = add and addend.ctypes.data != c.ctypes.data
    for j in range(0, c.shape[1], WIDTH):
        for i in range(0, m, ROWS):
            for r in range(ROWS):
                if LINES == 1:
                    prefetch(c, i + r, j)
                if addend_is_apart:
                    for line in range(j, j + WIDTH, LINE):
                        prefetch(addend, i + r, line)
            sums = sum_tile(a, i, b, j, c, ahead[:each])
            ahead = ahead[each:]
            for r in range(ROWS):
                if i + r < m:
                    store(c, i + r, j, sums[r] + load(addend, i + r, j) if add else sums[r])


def _word_multiplier(form: Format, tile: RegisterTile) -> Callable[..., None]:
    @primitive(types.UniTuple(VECTOR, tile.rows))
    def sum_tile(
        build: Builder, a: MatrixValue, i: Value, b: MatrixValue, j: Value, c: MatrixValue, ahead: MatrixValue
    ) -> Value:
        def fetch_results(p: Value) -> None:
            """Prefetches one line of c a turn, as the cache cannot wait for all of a wide tile's at once."""
            turn = build.udiv(p, INT64(tile.unroll))
            row = build.add(i, build.udiv(turn, INT64(LINES)))
            column = build.add(j, build.mul(build.urem(turn, INT64(LINES)), INT64(LINE)))
            prefetch_line(build, c.pointer(row, column, FLOAT))

        def fetch_ahead(p: Value, words: Value) -> None:
            """Spreads `ahead` over the depth. A burst of requests would stall the core."""
            first = build.lshr(build.mul(p, lines_per_256_words), INT64(8))
            count = build.lshr(build.add(build.mul(words, lines_per_256_words), INT64(255)), INT64(8))
            with cgutils.for_range(build, count) as loop:
                column = build.mul(build.add(first, loop.index), INT64(LINE))
                prefetch_line(build, ahead.pointer(INT64(0), column, FLOAT), cache_level=2)

        lines_per_256_words = build.udiv(build.mul(ahead.shape[0], INT64(256 * PANEL // LINE)), b.shape[0])

        # Known strides turn every address into a constant distance from one register.
        a.strides = [INT64(4 * PACKED_WORDS), INT64(4)]
        b.strides = [INT64(4 * PANEL), INT64(4)]
        rows = [build.add(i, INT64(r)) for r in range(tile.rows)]
        operands = Operands(
            a, rows, b, j, fetch_results if LINES > 1 and tile.unroll > 1 else None, fetch_ahead=fetch_ahead
        )
        return cgutils.pack_array(build, form.sum_tile(build, tile, operands))

    return variant(_multiply, tile.instruction.name, ROWS=tile.rows, sum_tile=sum_tile)


@dataclass(frozen=True)
class MicroKernel:
    products: Products
    #: The processor's feature that the kernel needs, by LLVM's name.
    feature: str | None
    pack_a: Callable[..., None]
    pack_b: Callable[..., None]
    multiply: Callable[..., None]
    #: The tile has this many rows, and WIDTH columns.
    rows: int
    #: The depth is cut into blocks at multiples of this.
    depth_unit: int
    instruction: Instruction | None = None
    form: Format | None = None

    @property
    def runs_here(self) -> bool:
        """Says whether this processor can run the micro-kernel.

        A row of the tile is at least two registers, so narrower vectors rule out the wide instructions.
        """
        if self.instruction is None or self.feature is None:
            return True
        return self.feature in FEATURES and 2 * self.instruction.lanes <= WIDTH

    def words(self, depth: int) -> int:
        """The words that so much depth takes in a packed column."""
        if self.form is None:
            return depth
        codes = -(-depth // WORD_BLOCK) * WORD_BLOCK // self.form.values_per_word
        return -(-depth // self.form.group) * self.form.header_words + codes

    @functools.cached_property
    def most_depth(self) -> int:
        """The depth that is packed at a time, at most."""
        return BLOCK_WORDS // self.words(self.depth_unit) * self.depth_unit

    def depth_blocks(self, depth: int) -> list[range]:
        size = block_size(depth, self.depth_unit, self.most_depth)
        return [range(start, min(start + size, depth)) for start in range(0, depth, size)]

    def twin(self) -> "MicroKernel":
        """Returns this micro-kernel in plain arithmetic, which any processor runs."""
        if self.instruction is None or self.form is None:
            return self
        return _low_precision(None, self.instruction.twin(), self.form, self.rows, unroll=2)


def _low_precision(
    feature: str | None, instruction: Instruction, form: Format, rows: int, unroll: int
) -> MicroKernel:
    pack_a, pack_b = converting_packers(form, instruction.is_matrix)
    multiply = _word_multiplier(form, RegisterTile(instruction, rows, WIDTH, unroll))
    return MicroKernel(form.products, feature, pack_a, pack_b, multiply, rows, form.group, instruction, form)


FLOAT32 = MicroKernel("f32", None, pack_float_a, pack_float_b, _multiply_floats, TILE_ROWS, PAIR)
call_multiply = by_address(_multiply_floats)

#: The fastest of each precision comes first. `vpmaddubsw` needs spare registers, and so fewer rows.
MICRO_KERNELS = {
    "float32": FLOAT32,
    "AVX-512 VNNI": _low_precision("avx512vnni", instructions.VPDPBUSD_512, UNSIGNED_BYTES, rows=6, unroll=4),
    "AVX-512 int8": _low_precision("avx512bw", instructions.VPMADDUBSW_512, SMALL_BYTES, rows=4, unroll=1),
    "AVX-VNNI": _low_precision("avxvnni", instructions.VPDPBUSD_256, UNSIGNED_BYTES, rows=6, unroll=4),
    "AVX2 int8": _low_precision("avx2", instructions.VPMADDUBSW_256, SMALL_BYTES, rows=4, unroll=1),
    "Arm i8mm": _low_precision("i8mm", instructions.SMMLA, SIGNED_BYTES, rows=6, unroll=2),
    "Arm sdot": _low_precision("dotprod", instructions.SDOT, SIGNED_BYTES, rows=6, unroll=1),
    "AVX-512 BF16": _low_precision("avx512bf16", instructions.VDPBF16PS, BFLOAT16_PAIRS, rows=6, unroll=4),
    "Arm bf16": _low_precision("bf16", instructions.BFMMLA, BFLOAT16_PAIRS, rows=6, unroll=2),
}


def micro_kernel_for(products: Products) -> MicroKernel:
    """Picks the fastest micro-kernel of a precision, or float32 where no instruction speeds it up."""
    usable = (each for each in MICRO_KERNELS.values() if each.products == products and each.runs_here)
    return next(usable, FLOAT32)


def dot_instruction() -> Instruction | None:
    """The fastest instruction here that multiplies bytes lane by lane."""
    usable = (x.instruction for x in MICRO_KERNELS.values() if x.products == "int8" and x.runs_here)
    return next((each for each in usable if each and not each.is_matrix), None)


def has_products(products: Products) -> bool:
    return micro_kernel_for(products).products == products


def outruns_float32(products: Products) -> bool:
    """Says whether products of that precision are faster here than float32 ones.

    It goes by the processor's design and times nothing, so that every run on one machine agrees.
    """
    return has_products(products) and (products != "bf16" or PROCESSOR.startswith(FAST_AT_BF16))


def fastest_products(quantized: bool) -> Products:
    """The precision that --matmul auto gives training steps. Only quantized weights may use int8."""
    if quantized and outruns_float32("int8"):
        return "int8"
    if outruns_float32("bf16"):
        return "bf16"
    return "f32"
