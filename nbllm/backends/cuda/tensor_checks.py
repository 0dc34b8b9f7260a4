"""The checks of the kernels for tensor cores, on values that bf16 holds exactly."""

from collections.abc import Callable, Iterator

import numpy as np

from nbllm.backends.check import Check, given, random_blocks, two_samples
from nbllm.backends.cuda.card import Card
from nbllm.backends.cuda.flash import kernels as flash
from nbllm.backends.cuda.gemm import mma, wgmma
from nbllm.dtypes import BLOCK_TYPES, DECODED_TYPES, DType, to_float32
from nbllm.graph import experts, ops
from nbllm.graph.autodiff import differentiate
from nbllm.graph.graph import Graph, Node, Op
from nbllm.graph.tensor import Tensor

#: For results that have been rounded to bf16's eight bits, once or a few times over.
ROUNDED_TOLERANCE = 2**-6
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
        results = [] if isinstance(op, ops.OutputLoss) else [y := self.apply(ops.Copy(), y)]
        graph, gradients = differentiate(self._graph, y, self._draw(*y.shape), self._trained)
        return Check(graph, [(x, op.name) for x in (*results, *gradients.values())], ROUNDED_TOLERANCE)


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
    """They are for a back end whose products are bf16."""
    generator = np.random.default_rng(0)

    def draw(*shape: int, dtype: DType = DType.F32) -> Tensor:
        return given(generator.integers(-99, 100, shape) / 64, dtype)

    yield from _products(draw, card)
    yield from _adapters(draw)
    yield from _row_wise(draw)
    yield from _attention(draw)
