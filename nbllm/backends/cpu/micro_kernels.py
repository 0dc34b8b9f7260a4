"""The table of the GEMM's micro-kernels, and the choice among them. docs/products.md describes them."""

from collections.abc import Callable
from dataclasses import dataclass

from nbllm.backends.cpu import instructions
from nbllm.backends.cpu.bfloat16 import BFLOAT16_PAIRS
from nbllm.backends.cpu.instructions import Instruction
from nbllm.backends.cpu.int8 import SIGNED_BYTES, SMALL_BYTES, UNSIGNED_BYTES
from nbllm.backends.cpu.packing import Format, pack_float_a, pack_float_b, rounding_packers
from nbllm.backends.cpu.register_tile import RegisterTile
from nbllm.backends.cpu.target import FEATURES, PROCESSOR, WIDTH
from nbllm.backends.cpu.tile import TILE_ROWS, multiply
from nbllm.backends.cpu.weights import PAIR
from nbllm.backends.cpu.word_tile import word_multiplier
from nbllm.runtime.precision import Products

#: The designs whose bf16 instruction outruns their float32 one. On a Xeon or an Apple core it is slower.
FAST_AT_BF16 = ("znver", "neoverse-v", "neoverse-n2", "neoverse-n3", "grace")


@dataclass(frozen=True)
class MicroKernel:
    products: Products
    #: The processor's feature that it needs, by LLVM's name.
    feature: str | None
    pack_a: Callable[..., None]
    pack_b: Callable[..., None]
    multiply: Callable[..., None]
    #: Its tile has this many rows, and WIDTH columns.
    rows: int
    #: The depth is cut into blocks at multiples of this.
    depth_unit: int
    instruction: Instruction | None = None
    form: Format | None = None

    @property
    def runs_here(self) -> bool:
        """A row of the tile is at least two registers, so narrower vectors rule out the wide instructions."""
        if self.instruction is None or self.feature is None:
            return True
        return self.feature in FEATURES and 2 * self.instruction.lanes <= WIDTH

    def twin(self) -> "MicroKernel":
        """The same in plain arithmetic, for any processor."""
        if self.instruction is None or self.form is None:
            return self
        return _rounding(None, self.instruction.twin(), self.form, self.rows, unroll=2)


def _rounding(
    feature: str | None, instruction: Instruction, form: Format, rows: int, unroll: int
) -> MicroKernel:
    pack_a, pack_b = rounding_packers(form, instruction.is_matrix)
    multiply = word_multiplier(form, RegisterTile(instruction, rows, WIDTH, unroll))
    return MicroKernel(form.products, feature, pack_a, pack_b, multiply, rows, form.group, instruction, form)


FLOAT32 = MicroKernel("f32", None, pack_float_a, pack_float_b, multiply, TILE_ROWS, PAIR)

#: Of each kind of product, the fastest comes first. `vpmaddubsw` needs spare registers, and so fewer rows.
MICRO_KERNELS = {
    "float32": FLOAT32,
    "AVX-512 VNNI": _rounding("avx512vnni", instructions.VPDPBUSD_512, UNSIGNED_BYTES, rows=6, unroll=4),
    "AVX-512 int8": _rounding("avx512bw", instructions.VPMADDUBSW_512, SMALL_BYTES, rows=4, unroll=1),
    "AVX-VNNI": _rounding("avxvnni", instructions.VPDPBUSD_256, UNSIGNED_BYTES, rows=6, unroll=4),
    "AVX2 int8": _rounding("avx2", instructions.VPMADDUBSW_256, SMALL_BYTES, rows=4, unroll=1),
    "Arm i8mm": _rounding("i8mm", instructions.SMMLA, SIGNED_BYTES, rows=6, unroll=2),
    "Arm sdot": _rounding("dotprod", instructions.SDOT, SIGNED_BYTES, rows=6, unroll=1),
    "AVX-512 BF16": _rounding("avx512bf16", instructions.VDPBF16PS, BFLOAT16_PAIRS, rows=6, unroll=4),
    "Arm bf16": _rounding("bf16", instructions.BFMMLA, BFLOAT16_PAIRS, rows=6, unroll=2),
}


def micro_kernel_for(products: Products) -> MicroKernel:
    """Without an instruction for them, rounded products would only be slower, so they are made exactly."""
    usable = (each for each in MICRO_KERNELS.values() if each.products == products and each.runs_here)
    return next(usable, FLOAT32)


def has_products(products: Products) -> bool:
    return micro_kernel_for(products).products == products


def fastest_products(quantized: bool) -> Products:
    """What training steps should use here, where the model's frozen weights are quantized or not.

    It goes by the processor's design and times nothing, so that every run on one machine agrees.
    """
    if quantized and has_products("int8"):
        return "int8"
    if has_products("bf16") and PROCESSOR.startswith(FAST_AT_BF16):
        return "bf16"
    return "f32"
