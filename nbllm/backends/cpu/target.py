"""The vector width for this processor."""

import os

from llvmlite import binding

from nbllm.errors import NbllmError

# One `Vector` spans several registers, so that the GEMM's tile of six vectors fills the register file:
# 24 of 32 registers with AVX-512 and NEON, 12 of 16 with AVX2 and SSE.
WIDTHS = {"avx512": 64, "avx2": 16, "neon": 16, "sse": 8}


_IS_X86 = binding.get_process_triple().startswith("x86")
_FEATURES = binding.get_host_cpu_features() if _IS_X86 else {}


def _instruction_set() -> str:
    if chosen := os.environ.get("NBLLM_CPU_VECTORS"):
        if chosen not in WIDTHS:
            raise NbllmError(f"NBLLM_CPU_VECTORS is {chosen!r}; it must be one of {', '.join(WIDTHS)}.")
        return chosen
    if not _IS_X86:
        return "neon"
    return "avx512" if _FEATURES.get("avx512f") else "avx2" if _FEATURES.get("avx2") else "sse"


INSTRUCTION_SET = _instruction_set()
WIDTH = WIDTHS[INSTRUCTION_SET]
#: Without this instruction, LLVM would widen a float16 by a function that the process may not have.
WIDENS_HALVES = bool(_FEATURES.get("f16c"))
