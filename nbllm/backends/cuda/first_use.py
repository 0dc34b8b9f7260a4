"""No card trains until its kernels have agreed with the CPU's. A pass is remembered."""

import importlib.metadata
import logging
from collections.abc import Callable

from nbllm.backends.check import check_bf16_products, check_kernels
from nbllm.backends.cuda.backend import CudaBackend
from nbllm.backends.cuda.card import CardError
from nbllm.backends.kernel_cache import cached_bytes
from nbllm.runtime.precision import BF16, EXACT

log = logging.getLogger(__name__)


def _require(backend: CudaBackend, check: Callable[[], dict[str, bool]], suffix: str = "") -> None:
    """The record is per card, driver, numba-cuda version and kernel source."""

    def run() -> bytes:
        log.info("Checking the kernels on %s against the CPU's. This happens once.", backend)
        if wrong := [op for op, right in check().items() if not right]:
            raise CardError(f"{backend} gives wrong results for {', '.join(wrong)}")
        return b"passed"

    cached_bytes(run, f"checks-{importlib.metadata.version('numba-cuda')}", backend.card.identity + suffix)


def ensure_checked(backend: CudaBackend) -> None:
    """Raises if the card's float32 kernels fail."""
    plain = CudaBackend(backend.card)
    _require(plain, lambda: check_kernels(plain, plain.card.multiprocessors))


def gives_up_tensor_cores(backend: CudaBackend) -> bool:
    """Turns the back end to float32 if its tensor-core kernels fail, and says whether it did."""
    try:
        if backend.precision != EXACT:
            _require(backend, lambda: check_bf16_products(CudaBackend(backend.card, BF16)), "-bf16")
    except CardError as error:
        log.warning("%s. Going on with float32 products.", error.cause)
        backend.precision = EXACT
        return True
    return False
