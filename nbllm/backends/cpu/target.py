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


def _features() -> frozenset[str]:
    """Those that Numba compiles for, which its own settings can narrow."""
    listed = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
    if PROCESSOR.startswith("apple-m"):
        listed += ",+dotprod"  # LLVM lists none on macOS, and goes by the name
    return frozenset(each[1:] for each in listed.split(",") if each.startswith("+"))


FEATURES = _features()


def _instruction_set() -> str:
    if chosen := os.environ.get("NBLLM_CPU_VECTORS"):
        if chosen not in WIDTHS:
            raise NbllmError(f"NBLLM_CPU_VECTORS is {chosen!r}; it must be one of {', '.join(WIDTHS)}.")
        return chosen
    if not binding.get_process_triple().startswith("x86"):
        return "neon"
    return "avx512" if "avx512f" in FEATURES else "avx2" if "avx2" in FEATURES else "sse"


INSTRUCTION_SET = _instruction_set()
WIDTH = WIDTHS[INSTRUCTION_SET]
#: Without this instruction, LLVM would widen a float16 by a function that the process may not have.
WIDENS_HALVES = "f16c" in FEATURES
