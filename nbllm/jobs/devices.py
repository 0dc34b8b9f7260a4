"""What this machine can run on."""

import platform
from dataclasses import dataclass
from typing import Any

from nbllm import host
from nbllm.backends.check import by_op, check_kernels
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.compiler import KERNELS as CPU_KERNELS
from nbllm.backends.cpu.target import FEATURES, INSTRUCTION_SET, PROCESSOR
from nbllm.backends.cuda.backend import CudaBackend
from nbllm.backends.cuda.compiler import KERNELS as CUDA_KERNELS
from nbllm.backends.cuda.driver.card import Card
from nbllm.backends.cuda.driver.discovery import find_cards
from nbllm.backends.cuda.driver.memory import PageLockedBuffer
from nbllm.backends.cuda.first_use import checks_for
from nbllm.backends.registry import Registry
from nbllm.errors import NbllmError
from nbllm.runtime.backend import CPU, CPU_MAPPED
from nbllm.runtime.precision import BF16

_X86_FEATURES = ("sse4.2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512vnni", "avxvnni", "avx512bf16")
_ARM_FEATURES = ("neon", "dotprod", "i8mm", "bf16", "sve")


@dataclass(frozen=True, kw_only=True)
class Devices:
    cpu: dict[str, Any]
    gpus: list[dict[str, Any]]
    #: Why there are no GPUs, if there are none.
    no_gpu_reason: str | None
    #: The ops that can run on a weight in each buffer type.
    buffers: dict[str, list[str]]
    #: If asked for: by device and op, whether its kernels agree with the CPU's on one thread.
    checks: dict[str, dict[str, bool]]


def _op_names(kernels: Registry, read_only: bool = False) -> list[str]:
    return sorted(op.__name__ for op in kernels.implementations if not (read_only and op.in_place))


def _check_card(card: Card) -> dict[str, bool]:
    """An op's own entry covers all its kernels. Those for tensor cores have a second entry too."""
    verdicts = []
    for check, backend in checks_for(card):
        for op, is_right in check.run(backend).items():
            verdicts += [
                (op, is_right),
                *([(f"{op} in bf16", is_right)] if backend.precision == BF16 else []),
            ]
    return by_op(verdicts)


def devices(*, check: bool = False) -> Devices:
    """The CPU and the usable GPUs. With `check`, every kernel is run on each of them."""
    try:
        gpus = [CudaBackend(card) for card in find_cards()]
        reason = None
    except NbllmError as error:
        gpus = []
        reason = str(error)
    buffers = {CPU.name: _op_names(CPU_KERNELS), CPU_MAPPED.name: _op_names(CPU_KERNELS, read_only=True)}
    if gpus:
        buffers[PageLockedBuffer.NAME] = buffers[CPU.name]
        buffers |= {gpu.name: _op_names(CUDA_KERNELS) for gpu in gpus}
    checks = {}
    if check:
        checks[CpuBackend.name] = check_kernels(CpuBackend(max(2, host.default_threads())))
        for gpu in gpus:
            checks[gpu.name] = _check_card(gpu.card)
    return Devices(
        cpu={
            "model": f"{platform.machine()} {PROCESSOR}",
            "features": [name for name in _X86_FEATURES + _ARM_FEATURES if name in FEATURES],
            "vectors": INSTRUCTION_SET,
            "threads": host.default_threads(),
            "free_bytes": host.available_memory(),
        },
        gpus=[
            {
                "name": gpu.name,
                "model": gpu.card.model,
                "compute_capability": "{}.{}".format(*gpu.card.capability),
                "free_bytes": gpu.card.free_memory,
            }
            for gpu in gpus
        ],
        no_gpu_reason=reason,
        buffers=buffers,
        checks=checks,
    )
