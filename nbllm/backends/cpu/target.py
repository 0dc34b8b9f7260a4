"""The vector width and the optional instructions of this processor."""

import os

import numba
from llvmlite import binding
from numba.core.codegen import get_host_cpu_features

from nbllm.errors import NbllmError

# One `Vector` spans several registers, so that the GEMM's tile of six vectors fills the register file:
# 24 of 32 registers with AVX-512 and NEON, 12 of 16 with AVX2 and SSE.
WIDTHS = {"avx512": 64, "avx2": 16, "neon": 16, "sse": 8}


#: LLVM's name for the design that Numba compiles for, such as "znver4".
PROCESSOR: str = numba.config.CPU_NAME or binding.get_host_cpu_name()
_TRIPLE: str = binding.get_process_triple()
IS_X86 = _TRIPLE.startswith("x86")

_ARM_INSTRUCTIONS = {"dotprod": "sdot", "i8mm": "usdot", "bf16": "bfcvt"}
_DOT_PRODUCT = """
define i32 @dot_{extend}(<16 x i8> %a, <16 x i8> %b) {{
  %x = {extend} <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}}
"""
_ROUNDING = """
define bfloat @narrow(float %x) {
  %rounded = fptrunc float %x to bfloat
  ret bfloat %rounded
}
"""
_ARM_PROBE = _DOT_PRODUCT.format(extend="sext") + _DOT_PRODUCT.format(extend="zext") + _ROUNDING


def arm_features(triple: str, processor: str, listed: str) -> set[str]:
    """Detects Arm's dotprod, i8mm and bf16 features.

    LLVM lists none of them on macOS or Linux, but knows them by the processor's name. So this compiles three
    small functions, and looks at the instructions that LLVM picks.
    """
    machine = binding.Target.from_triple(triple).create_target_machine(processor, listed)
    words = machine.emit_assembly(binding.parse_assembly(_ARM_PROBE)).replace(".", " ").split()
    return {feature for feature, instruction in _ARM_INSTRUCTIONS.items() if instruction in words}


def _features() -> frozenset[str]:
    """The processor's features that Numba compiles for, which its own settings can narrow."""
    listed = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
    features = {each[1:] for each in listed.split(",") if each.startswith("+")}
    if _TRIPLE.startswith(("aarch64", "arm64")):
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features |= arm_features(_TRIPLE, PROCESSOR, listed)
    return frozenset(features)


FEATURES = _features()


def _instruction_set() -> str:
    if chosen := os.environ.get("NBLLM_CPU_VECTORS"):
        if chosen not in WIDTHS:
            raise NbllmError(f"NBLLM_CPU_VECTORS is {chosen!r}; it must be one of {', '.join(WIDTHS)}.")
        return chosen
    if not IS_X86:
        return "neon"
    if "avx512f" in FEATURES:
        return "avx512"
    return "avx2" if "avx2" in FEATURES else "sse"


INSTRUCTION_SET = _instruction_set()
WIDTH = WIDTHS[INSTRUCTION_SET]
#: Whether one instruction casts float16. Without it, LLVM would call a function that the process may not
#: have.
WIDENS_HALVES = "f16c" in FEATURES or not IS_X86
