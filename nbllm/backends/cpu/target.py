"""The vector width for this processor."""

import os

from llvmlite import binding

from nbllm.errors import NbllmError

# One `Vector` spans several registers, so that the GEMM's tile of six vectors fills the register file:
# 24 of 32 registers with AVX-512 and NEON, 12 of 16 with AVX2 and SSE.
WIDTHS = {"avx512": 64, "avx2": 16, "neon": 16, "sse": 8}


def _instruction_set() -> str:
    if chosen := os.environ.get("NBLLM_CPU_VECTORS"):
        if chosen not in WIDTHS:
            raise NbllmError(f"NBLLM_CPU_VECTORS is {chosen!r}; it must be one of {', '.join(WIDTHS)}.")
        return chosen
    if not binding.get_process_triple().startswith("x86"):
        return "neon"
    features = binding.get_host_cpu_features()
    return "avx512" if features.get("avx512f") else "avx2" if features.get("avx2") else "sse"


INSTRUCTION_SET = _instruction_set()
WIDTH = WIDTHS[INSTRUCTION_SET]
