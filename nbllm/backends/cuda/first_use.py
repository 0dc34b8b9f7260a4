"""No card trains until its kernels have agreed with the CPU's. A pass is remembered."""

import importlib.metadata
import logging

from nbllm.backends.check import check_kernels
from nbllm.backends.cuda.backend import CudaBackend
from nbllm.backends.cuda.card import CardError
from nbllm.backends.kernel_cache import cached_bytes

log = logging.getLogger(__name__)


def ensure_checked(backend: CudaBackend) -> None:
    """Raises if the card fails. The record is per card, driver, numba-cuda version and kernel source."""

    def check() -> bytes:
        log.info("Checking the kernels on %s against the CPU's. This happens once.", backend)
        agrees = check_kernels(backend, backend.card.multiprocessors)
        if wrong := [op for op, right in agrees.items() if not right]:
            raise CardError(f"{backend} gives wrong results for {', '.join(wrong)}")
        return b"passed"

    cached_bytes(check, f"checks-{importlib.metadata.version('numba-cuda')}", backend.card.identity)
