"""A quick test of every kernel of a back end against the CPU's, on small random inputs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.dtypes import BLOCK_TYPES, Array, DType, Shape, byte_size, from_float32, to_float32
from nbllm.graph import branches, experts, ops, recurrent, updates
from nbllm.graph.autodiff import differentiate
from nbllm.graph.graph import Graph, Node, Op
from nbllm.graph.tensor import Role, Tensor
from nbllm.runtime.backend import Backend
from nbllm.runtime.planner import plan_memory
from nbllm.runtime.program import Program
from nbllm.runtime.scheduler import Placement, Schedule, schedule

TOLERANCE = 1e-4


def given(values: Array, dtype: DType = DType.F32) -> Tensor:
    stored = values.astype(np.int32) if dtype is DType.I32 else from_float32(values.astype(np.float32), dtype)
    return Tensor("given", values.shape, dtype, Role.WEIGHT, lambda: stored)


def random_blocks(shape: Shape, dtype: DType) -> Tensor:
    """Makes a quantized weight of random bytes. Bytes below 64 keep every scale finite."""
    blocks = np.random.default_rng(0).integers(
        64, size=(shape[0], byte_size(shape[1:], dtype)), dtype=np.uint8
    )
    return Tensor("given", shape, dtype, Role.WEIGHT, blocks.copy)


def two_samples(first: int, second: int, shared: int) -> list[Tensor]:
    """Makes attention's ranges for two samples. The second also sees `shared` rows of the first."""
    return [given(np.repeat([0, row], [first, second]), DType.I32) for row in (first, 0, shared)]


def _applied(draw: Callable[..., Tensor], op: Op, *inputs: Tensor, trained: int = 0) -> Graph:
    """Builds a graph of one op, with the gradients of its first `trained` inputs for a random upstream."""
    graph = Graph()
    y = graph.apply(op, *inputs, name="y")
    return differentiate(graph, y, draw(*y.shape), inputs[:trained])[0] if trained else graph


def _graphs(multiprocessors: int) -> Iterator[Graph]:
    generator = np.random.default_rng(0)

    def normal(*shape: int, dtype: DType = DType.F32) -> Tensor:
        return given(generator.normal(size=shape), dtype)

    def whole(*values: int) -> Tensor:
        return given(np.array(values), DType.I32)

    applied = functools.partial(_applied, normal)
    yield applied(ops.Copy(), normal(2, 300))
    yield applied(ops.GetRows(), normal(3, 70), whole(2, 0, 2), trained=1)
    yield applied(ops.Linear(), normal(9, 37), normal(22, 37), normal(9, 22), trained=2)
    yield applied(ops.Linear(), normal(1, 137), normal(9, 137), normal(9))
    yield applied(ops.Linear(), normal(8, 12), normal(20, 12), trained=2)
    yield applied(ops.Linear(), normal(8, 12), normal(20, 12, dtype=DType.F16))
    # A card takes the GEMM's large tile only for a product that keeps it busy.
    tall = normal(128 * multiprocessors + 128, 68)
    yield applied(ops.Linear(), tall, normal(68, 68), trained=2)
    yield applied(ops.Linear(), tall, normal(72, 68, dtype=DType.BF16))
    for dtype in BLOCK_TYPES:
        for rows in (2, 5):
            yield applied(ops.Linear(), normal(rows, 256), random_blocks((3, 256), dtype))
    for dtype in (DType.F16, DType.BF16):
        yield applied(ops.Linear(), normal(2, 28), normal(3, 28, dtype=dtype))
    # A card has more kernels for Q4_K: for tall weights, for long rows, and for inputs that are not aligned.
    yield applied(ops.Linear(), normal(1, 256), random_blocks((4100, 256), DType.Q4_K))
    yield applied(ops.Linear(), normal(1, 4352), random_blocks((9, 4352), DType.Q4_K))
    yield applied(ops.Linear(), normal(1, 257).columns(1, 257), random_blocks((3, 256), DType.Q4_K))
    factors = normal(9, 37), normal(40, 37), normal(9, 3), normal(40, 3)
    yield Graph([Node(branches.LinearWithBranch(), (normal(9, 40),), factors)])
    factors = normal(9, 37), normal(37, 40), normal(9, 3), normal(3, 40)
    yield Graph([Node(branches.LinearBackwardInputWithBranch(), (normal(9, 40),), factors, accumulate=True)])
    yield applied(ops.Reshape(3), normal(2, 6), trained=1)
    yield applied(ops.Add(), normal(2, 70), normal(70), trained=2)
    yield applied(ops.Norm(1e-5, centered=True), normal(2, 80), normal(40), normal(40), trained=3)
    yield applied(ops.Norm(1e-5), normal(2, 42), normal(42))  # a card has another kernel for whole chunks
    yield applied(ops.RopeTable(8, 3, 1.1), whole(0, 7, 4000), given(np.array([1, 0.1, 0.01])))
    table = given(np.array([[0.6, 0.6, -0.8, 0.8]]))
    yield applied(ops.Rope(), normal(1, 6), table, trained=1)
    q = normal(35, 16)
    k = normal(35, 8)
    v = normal(35, 8)
    yield applied(
        ops.Attention(8, 0.35),
        q,
        k,
        v,
        *two_samples(5, 30, shared=3),
        given(np.array([0.1, 0.2])),
        trained=3,
    )
    graph = Graph()
    sinks = normal(2)
    bounded = ops.Attention(8, 0.35, cap=1.5, has_sinks=True)
    y = graph.apply(bounded, q, k, v, *two_samples(5, 30, shared=0), sinks, name="y")
    yield differentiate(graph, y, normal(*y.shape), [q, k, v, sinks])[0]
    for rows in (1, 3):
        yield applied(ops.CachedAttention(8, 0.35), whole(32), normal(rows, 16), k, v, whole(*[2] * rows))
    yield applied(ops.DecodeAttention(8, 0.35), whole(34, 3), normal(2, 16), k, v, whole(5, 0))
    yield Graph([Node(ops.SetRows(), (normal(4, 70),), (normal(2, 70), whole(3, 1)))])
    for curve in ops.Curve:
        yield applied(ops.Activation(curve, 0.5), normal(2, 70), normal(2, 70), trained=2)
    starts = whole(0, 0, 0, 3)
    yield applied(recurrent.Convolution(), normal(4, 70), normal(70, 3), starts, trained=2)
    gates = (given(generator.uniform(*span, (4, 2))) for span in ((-1, 0), (0, 1)))
    remembered = normal(4, 2), normal(4, 2), normal(4, 4), *gates
    yield applied(recurrent.DeltaRule(), *remembered, starts, trained=5)
    yield Graph([Node(recurrent.CachedDeltaRule(), (normal(4, 4), normal(2, 4)), (*remembered, whole(1)))])
    scanned = normal(4, 3), normal(4, 3), *remembered[2:4]
    yield applied(recurrent.Scan(1), *scanned, starts, trained=4)
    yield Graph([Node(recurrent.CachedScan(1), (normal(4, 4), normal(3, 4)), (*scanned, whole(1)))])
    yield applied(experts.Route(2), normal(40, 3), trained=1)
    yield applied(experts.ExpertLinear(3), normal(5, 9), normal(14, 9), whole(0, 2, 5), trained=2)
    by_codebook = random_blocks((6, 256), DType.IQ2_S)  # a card has another kernel for such types
    yield applied(experts.ExpertLinear(3), normal(5, 256), by_codebook, whole(0, 2, 5))
    yield applied(experts.MixExperts(), normal(4, 70), normal(2, 2), whole(2, 0, 1, 3), trained=2)
    for trained in (1, 2):
        yield applied(
            ops.OutputLoss(5.0), normal(3, 8), normal(45, 8), whole(44, 3, 0), whole(2), trained=trained
        )
    taught = ops.OutputLoss(5.0, ops.Teaching(2.0, 0.7, 4.0))
    teacher = normal(3, 6), normal(43, 6)
    yield applied(taught, normal(3, 8), normal(45, 8), whole(44, 3, 0), whole(2), *teacher, trained=2)
    x = normal(3, 8)
    head = normal(45, 8)
    dlosses = normal(3)
    softmaxes = normal(3, 2)
    scored = whole(44, 3, 0), whole(2), dlosses
    outputs = normal(3), whole(0, 0, 0), normal(3, 8), softmaxes
    deferred = Node(ops.OutputLossBackwardDeferred(5.0, None), outputs, (x, head, *scored))
    band = Node(
        ops.OutputLossBackwardBand(5.0, 2), (normal(43, 8),), (x, head.rows(2, 45), *scored, softmaxes)
    )
    yield Graph([deferred, band])
    narrow = normal(2, 70, dtype=DType.BF16)
    yield Graph(
        [Node(ops.Narrow(), (narrow,), (normal(2, 70),)), Node(ops.Widen(), (normal(2, 70),), (narrow,))]
    )
    # Rounding would magnify the last bit in which two devices differ, so here the arithmetic is exact.
    inputs = given(generator.integers(-9, 9, (2, 300))), given(np.array([1 / 64, 1, 1, 2, 4])), whole(5)
    for op, dtype in (
        (updates.Sgd(momentum=0.5), DType.BF16),
        (updates.AdamW(), DType.F32),
        (updates.AdamW8bit(beta1=0.5, beta2=0.75), DType.F32),
    ):
        weight = normal(2, 300, dtype=dtype)
        yield Graph([Node(op, (weight, *op.state(weight), normal(1)), inputs)] * 2)
    weight = normal(2, 300)
    adafactor = updates.Adafactor()
    rates = given(np.array([0.1, 1, 1, 0.5, 0]))
    yield Graph(
        [Node(adafactor, (weight, *adafactor.state(weight), normal(1)), (inputs[0], rates, whole(5)))]
    )
    yield Graph([Node(updates.Dot(), (normal(1),), (inputs[0], inputs[0]))])
    yield Graph([Node(updates.Combine(), (normal(1, 600),), (inputs[0], normal(2)))])


def _as_numbers(stored: Array, dtype: DType) -> Array:
    return (to_float32(stored, dtype) if dtype is DType.BF16 else stored).astype(np.float64)


@dataclass(frozen=True)
class Check:
    graph: Graph
    #: The tensors that are compared, each with the name of the op that it speaks for.
    results: Sequence[tuple[Tensor, str]]
    tolerance: float = TOLERANCE

    def __post_init__(self) -> None:
        for tensor, _ in self.results:
            tensor.role = Role.STATE if tensor.role is Role.TEMPORARY else tensor.role

    @classmethod
    def of(cls, graph: Graph) -> "Check":
        """Makes a check that compares every output of the graph."""
        return cls(graph, [(output, node.op.name) for node in graph.nodes for output in node.outputs])

    def schedule(self, backend: Backend) -> Schedule:
        lasting = (x.root for node in self.graph.nodes for x in node.tensors if x.role is not Role.TEMPORARY)
        return schedule(
            {"check": self.graph}, Placement([backend], dict.fromkeys(lasting, backend.buffer_type))
        )

    def _values(self, backend: Backend) -> list[Array]:
        program = Program(plan_memory(self.schedule(backend)))
        program.run("check")
        return [_as_numbers(program.read(tensor), tensor.dtype) for tensor, _ in self.results]

    def run(self, backend: Backend) -> dict[str, bool]:
        """Says for each op whether the back end agrees with the CPU on one thread."""
        pairs = zip(self._values(backend), self._values(CpuBackend(1)), strict=True)
        verdicts = [
            np.abs(actual - exact).max() <= self.tolerance * np.abs(exact).max() for actual, exact in pairs
        ]
        return by_op(zip((op for _, op in self.results), verdicts, strict=True))


def by_op(verdicts: Iterable[tuple[str, bool]]) -> dict[str, bool]:
    agrees: dict[str, bool] = {}
    for op, verdict in verdicts:
        agrees[op] = bool(verdict) and agrees.get(op, True)
    return agrees


def exact_checks(multiprocessors: int = 1) -> Iterator[Check]:
    return map(Check.of, _graphs(multiprocessors))


def check_kernels(backend: Backend, multiprocessors: int = 1) -> dict[str, bool]:
    """Says for each op whether the back end's float32 kernels agree with the CPU's on one thread."""
    return by_op(pair for check in exact_checks(multiprocessors) for pair in check.run(backend).items())
