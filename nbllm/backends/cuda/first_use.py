"""No kernel runs a user's job on a card until it has agreed with the CPU's. A pass is remembered.

Only the kernels that a plan needs are checked, because compiling them all takes minutes.
"""

import functools
import importlib.metadata
import logging
from collections.abc import Iterator
from typing import NamedTuple

from nbllm.backends.check import Check, exact_checks
from nbllm.backends.cuda.backend import CudaBackend
from nbllm.backends.cuda.card import Card, CardError
from nbllm.backends.cuda.commands import calls_of
from nbllm.backends.cuda.gemm import wgmma
from nbllm.backends.cuda.tensor_checks import tensor_checks
from nbllm.backends.kernel_cache import cached_bytes
from nbllm.graph import ops
from nbllm.runtime.planner import at_every_extent
from nbllm.runtime.precision import BF16, EXACT
from nbllm.runtime.scheduler import Schedule

log = logging.getLogger(__name__)


class _Trial(NamedTuple):
    check: Check
    backend: CudaBackend
    kernels: frozenset[str]


class _TrialError(CardError):
    def __init__(self, trial: _Trial, cause: str) -> None:
        super().__init__(cause)
        self.trial = trial


def kernels_of(schedule: Schedule, backend: CudaBackend) -> frozenset[str]:
    """The names of those that the back end may launch."""
    splits = (split for splits in schedule.splits.values() for split in splits if split.backend is backend)
    nodes = [node for split in splits for node in split.nodes if not isinstance(node.op, ops.Transfer)]
    launches = (backend.sketch(node).launch for node in at_every_extent(nodes))
    return frozenset(call.function.name for call in calls_of(launches))


def checks_for(card: Card) -> Iterator[tuple[Check, CudaBackend]]:
    exact = CudaBackend(card)
    yield from ((check, exact) for check in exact_checks(card.multiprocessors))
    if card.has_tensor_cores:
        rounding = CudaBackend(card, BF16)
        yield from ((check, rounding) for check in tensor_checks(card))


@functools.cache
def _announce(card: Card) -> None:
    log.info("Checking the kernels on %s (%s) against the CPU's. This happens once.", card.name, card.model)


def _require(backend: CudaBackend, schedule: Schedule) -> None:
    """The record is per kernel, card, driver, numba-cuda version and kernel source."""
    card = backend.card
    needed = kernels_of(schedule, backend)
    passed: set[str] = set()

    @functools.cache
    def trials() -> list[_Trial]:
        return [_Trial(check, on, kernels_of(check.schedule(on), on)) for check, on in checks_for(card)]

    def try_kernel(name: str) -> bytes:
        if name not in passed:
            _announce(card)
            # The one that compiles least beyond the plan. A float32 kernel is best tried by itself.
            trial = min(
                (each for each in trials() if name in each.kernels),
                key=lambda each: (each.backend.precision != EXACT, len(each.kernels - needed)),
            )
            try:
                wrong = [op for op, is_right in trial.check.run(trial.backend).items() if not is_right]
            except CardError as error:
                raise _TrialError(trial, error.cause) from error
            if wrong:
                raise _TrialError(trial, f"{trial.backend} gives wrong results for {', '.join(wrong)}")
            passed.update(trial.kernels)
        return b"passed"

    target = f"checks-{importlib.metadata.version('numba-cuda')}"
    for name in sorted(needed):
        cached_bytes(functools.partial(try_kernel, name), target, f"{card.identity}-{name}")


def falls_back(backend: CudaBackend, schedule: Schedule) -> bool:
    """Checks the schedule's kernels, and says whether the back end has had to turn to plainer ones.

    wgmma gives way to mma.sync, and that to float32. It raises if a float32 kernel fails.
    """
    try:
        _require(backend, schedule)
    except _TrialError as error:
        if error.trial.backend.precision == EXACT:
            raise
        if any(each.name in error.trial.kernels for each in wgmma.KERNELS.values()):
            log.warning("%s. Going on without Hopper's own instructions.", error.cause)
            backend.card.allows_wgmma = False
        else:
            log.warning("%s. Going on with float32 products.", error.cause)
            backend.precision = EXACT
        return True
    return False
