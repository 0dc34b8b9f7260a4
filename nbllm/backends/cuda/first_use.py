"""Checks each kernel against the CPU's before it first runs a job on a card, and remembers a pass.

Only the kernels that a plan needs are checked, because compiling them all takes minutes. The float32
kernels take the checks of `backends/check.py`. The checks for tensor cores are here, on values that bf16
holds exactly.
"""

import functools
import importlib.metadata
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nbllm.backends.check import Check, exact_checks, given, random_blocks, two_samples
from nbllm.backends.cuda.backend import CudaBackend
from nbllm.backends.cuda.driver.card import Card, CardError
from nbllm.backends.cuda.driver.commands import calls_of
from nbllm.backends.cuda.gemm import mma, wgmma
from nbllm.backends.cuda.ops import flash
from nbllm.backends.kernel_cache import cached_bytes
from nbllm.dtypes import BLOCK_TYPES, DECODED_TYPES, DType, to_float32
from nbllm.graph import experts, ops
from nbllm.graph.autodiff import differentiate
from nbllm.graph.graph import Graph, Node, Op
from nbllm.graph.tensor import Tensor
from nbllm.runtime.planner import at_every_extent
from nbllm.runtime.precision import BF16, EXACT
from nbllm.runtime.scheduler import Schedule

log = logging.getLogger(__name__)

#: The tolerance for results that have been cast to bf16's eight bits, once or a few times over.
BF16_TOLERANCE = 2**-6
Draw = Callable[..., Tensor]


class _Model:
    """A graph whose activations are temporaries, so that it is fused and kept in bf16 as a model's is."""

    def __init__(self, draw: Draw) -> None:
        self._draw = draw
        self._graph = Graph()
        self._trained: list[Tensor] = []

    def trained(self, *shape: int) -> Tensor:
        self._trained.append(self._draw(*shape))
        return self._trained[-1]

    def activation(self, *shape: int) -> Tensor:
        return self.apply(ops.Add(), given(np.zeros(shape)), self.trained(*shape))

    def apply(self, op: Op, *inputs: Tensor) -> Tensor:
        return self._graph.apply(op, *inputs, name="y")

    def check(self, op: Op, *inputs: Tensor) -> Check:
        """Compares the gradients, and the result unless it is the loss, which they imply."""
        y = self.apply(op, *inputs)
        results = []
        if not isinstance(op, ops.OutputLoss):
            y = self.apply(ops.Copy(), y)
            results.append(y)
        graph, gradients = differentiate(self._graph, y, self._draw(*y.shape), self._trained)
        return Check(graph, [(x, op.name) for x in (*results, *gradients.values())], BF16_TOLERANCE)


def _products(draw: Draw, card: Card) -> Iterator[Check]:
    for tile in wgmma.TILES if card.uses_wgmma else mma.TILES:
        m = tile.rows * card.multiprocessors - 3  # a card takes a tile only for a product that keeps it busy
        n = tile.columns - 8
        for op, a, b in (
            (ops.Linear(), (m, 150), (n, 150)),
            (ops.LinearBackwardInput(), (m, 150), (150, n)),
            (ops.LinearBackwardWeight(), (150, m), (150, n)),
        ):
            yield Check.of(Graph([Node(op, (Tensor("y", (m, n)),), (draw(*a), draw(*b)))]))
    model = _Model(draw)
    inputs = model.activation(70, 24), model.trained(48, 24), given(np.array([0, 3, 70]), DType.I32)
    yield model.check(experts.ExpertLinear(70), *inputs)


def _adapters(draw: Draw) -> Iterator[Check]:
    for dtype in DECODED_TYPES:
        weight = random_blocks((24, 256), dtype) if dtype in BLOCK_TYPES else draw(24, 256, dtype=dtype)
        assert weight.load
        # The adapter's share is about as large as the weight's, so that neither hides a fault in the other.
        scale = float(to_float32(weight.load(), dtype).std(dtype=np.float64)) / 4
        model = _Model(draw)
        x = model.activation(37, 256)
        base = model.apply(ops.Linear(), x, weight)
        thin = model.apply(ops.Copy(scale), model.apply(ops.Linear(), x, model.trained(20, 256)))
        yield model.check(ops.Linear(), thin, model.trained(24, 20), base)


def _row_wise(draw: Draw) -> Iterator[Check]:
    model = _Model(draw)
    yield model.check(ops.Add(), model.activation(5, 72), model.activation(5, 72))
    model = _Model(draw)
    yield model.check(ops.Norm(1e-5, True), model.activation(5, 640), model.trained(320), model.trained(320))
    model = _Model(draw)
    yield model.check(
        ops.Rope(8), model.activation(5, 64), given(np.tile(np.repeat([0.6, -0.8, 0.8], [16, 8, 8]), (5, 1)))
    )
    for curve in (ops.Curve.SILU, ops.Curve.GELU):
        model = _Model(draw)
        yield model.check(ops.Activation(curve), model.activation(5, 72), model.activation(5, 72))
    for cap in (0.0, 5.0):
        model = _Model(draw)
        scored = given(np.array([47, 3, 0, 9, 9]), DType.I32), given(np.array([4]), DType.I32)
        yield model.check(ops.OutputLoss(cap), model.activation(5, 8), model.trained(48, 8), *scored)


def _attention(draw: Draw) -> Iterator[Check]:
    for largest, is_capped in flash.KERNELS:
        model = _Model(draw)
        size = largest - 8
        matrices = model.activation(70, 2 * size), model.activation(70, size), model.activation(70, size)
        op = ops.Attention(size, size**-0.5, 2.0 if is_capped else 0.0)
        yield model.check(op, *matrices, *two_samples(5, 65, shared=3))


def tensor_checks(card: Card) -> Iterator[Check]:
    """Yields the checks for a back end whose products are bf16."""
    generator = np.random.default_rng(0)

    def draw(*shape: int, dtype: DType = DType.F32) -> Tensor:
        return given(generator.integers(-99, 100, shape) / 64, dtype)

    yield from _products(draw, card)
    yield from _adapters(draw)
    yield from _row_wise(draw)
    yield from _attention(draw)


class _Trial(NamedTuple):
    check: Check
    backend: CudaBackend
    kernels: frozenset[str]


class _TrialError(CardError):
    def __init__(self, trial: _Trial, cause: str) -> None:
        super().__init__(cause)
        self.trial = trial


def kernels_of(schedule: Schedule, backend: CudaBackend) -> frozenset[str]:
    """The names of the kernels that the back end may launch for a schedule."""
    splits = (split for splits in schedule.splits.values() for split in splits if split.backend is backend)
    nodes = [node for split in splits for node in split.nodes if not isinstance(node.op, ops.Transfer)]
    launches = (backend.sketch(node).launch for node in at_every_extent(nodes))
    return frozenset(call.function.name for call in calls_of(launches))


def checks_for(card: Card) -> Iterator[tuple[Check, CudaBackend]]:
    exact = CudaBackend(card)
    yield from ((check, exact) for check in exact_checks(card.multiprocessors))
    if card.has_tensor_cores:
        casting = CudaBackend(card, BF16)
        yield from ((check, casting) for check in tensor_checks(card))


@functools.cache
def _announce(card: Card) -> None:
    log.info("Checking the kernels on %s (%s) against the CPU's. This happens once.", card.name, card.model)


def _require(backend: CudaBackend, schedule: Schedule) -> None:
    """Checks the schedule's kernels that have not passed before.

    The record is per kernel, card, driver, numba-cuda version and kernel source.
    """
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
