"""Runs a graph's nodes straight on a back end, with every array fenced in by guard values."""

import zlib
from dataclasses import asdict

import gguf
import numpy as np

from nbllm.dtypes import BLOCK_TYPES, DType, element_of, from_float32, to_float32
from nbllm.graph.graph import Graph
from nbllm.graph.tensor import Role, Tensor
from tests.backends.cases import REFERENCES, Values

FORWARD_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 2e-5
GUARD_BYTES = 256
POISON = 0xFF  # as float32 or float16, a NaN: whatever reads it spoils a result
#: Every back end and mode asks for the same ones, and they take longer than the kernels do.
SLOPES = {}


class Bench:
    """Gives each tensor its own poisoned arena, so that stray reads, stray writes and gaps all show."""

    def __init__(self, backend):
        self.backend = backend
        self.memory = backend.buffer_type
        self.arrays = {}
        self.arenas = []

    def array(self, tensor):
        if tensor.root not in self.arrays:
            whole = Tensor("arena", (tensor.root.nbytes // 4 + 1 + 2 * GUARD_BYTES // 4,))
            arena = self.memory.allocate(whole.nbytes)
            fenced = self.memory.view(arena, 0, whole)
            self.memory.write(fenced, np.full(whole.nbytes, POISON, np.uint8).view(np.float32))
            self.arenas.append((tensor.root, fenced))
            self.arrays[tensor.root] = self.memory.view(arena, GUARD_BYTES, tensor.root)
        return self.arrays[tensor.root][tensor.index] if tensor.base else self.arrays[tensor]

    def write(self, tensor, values):
        self.memory.write(self.array(tensor), np.asarray(values, element_of(tensor.dtype)))

    def read(self, tensor):
        return np.array(self.memory.read(self.array(tensor.root))[tensor.index])

    def bind(self, node):
        assert self.backend.refusal(node) is None
        return self.backend.bind(
            node, [self.array(each) for each in (*node.tensors, *self.backend.scratch(node))]
        )

    def run(self, nodes):
        for node in nodes:
            before = [self.read(tensor).tobytes() for tensor in node.inputs]
            self.backend.run([self.bind(node)])
            assert [self.read(tensor).tobytes() for tensor in node.inputs] == before, "an input changed"
        for tensor, fenced in self.arenas:
            raw = self.memory.read(fenced).view(np.uint8)
            guards = np.concatenate([raw[:GUARD_BYTES], raw[GUARD_BYTES + tensor.nbytes :]])
            assert (guards == POISON).all(), f"a kernel wrote outside {tensor}"


def assert_close(actual, expected, tolerance):
    """Compares by the worst element, relative to the largest expected one, so one bad edge cannot hide."""
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def random_blocks(random, shape, dtype, limit=np.inf):
    """Makes blocks of any bytes at all, so long as they decode to values below the limit."""
    elements, size = gguf.GGML_QUANT_SIZES[dtype]
    blocks = random.integers(256, size=(1000, size), dtype=np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        usable = abs(gguf.dequantize(blocks, dtype)).max(axis=1) < limit
    return random.choice(blocks[usable], np.prod(shape) // elements).reshape(shape[0], -1)


class Problem:
    """A case's op as a graph, with its inputs on the bench. Strided inputs are the middle of wider ones."""

    def __init__(self, case, backend, strided=False):
        self.case = case
        self.bench = Bench(backend)
        self.random = np.random.default_rng(0)
        self.inputs = []
        self.values = []
        self.trained = []
        for position, given in enumerate(case.inputs):
            if isinstance(given, Values) and given.dtype in BLOCK_TYPES:
                stored = random_blocks(self.random, given.shape, given.dtype, 3 * given.spread)
                tensor = Tensor("x", given.shape, given.dtype, Role.INPUT)
                self.bench.write(tensor, stored)
                self.values.append(gguf.dequantize(stored, given.dtype).astype(np.float64))
            elif isinstance(given, Values):
                values = self.random.normal(given.mean, given.spread, given.shape).astype(np.float32)
                tensor = self.place(from_float32(values, given.dtype), given.dtype, strided)
                self.values.append(to_float32(self.bench.read(tensor), given.dtype).astype(np.float64))
                if given.dtype is DType.F32 and not given.frozen:
                    self.trained.append(position)
            else:
                whole = given.dtype == np.int32
                tensor = self.place(given, DType.I32 if whole else DType.F32)
                self.values.append(given if whole else given.astype(np.float64))
            self.inputs.append(tensor)
        self.graph = Graph()
        self.outputs = self.graph.apply_all(case.op, *self.inputs, name="y")

    def place(self, values, dtype=DType.F32, strided=False):
        if not strided or values.ndim == 1:
            tensor = Tensor("x", values.shape, dtype, Role.INPUT)
            self.bench.write(tensor, values)
            return tensor
        filler = from_float32(np.full(1, np.nan, np.float32), dtype)[0]
        return self.place(np.pad(values, [(0, 0), (3, 2)], constant_values=filler), dtype).columns(
            3, 3 + values.shape[1]
        )

    def expected(self, values):
        return REFERENCES[type(self.case.op)](*values, **asdict(self.case.op))

    def claim_outputs(self):
        for output, expected in zip(self.outputs, self.expected(self.values), strict=True):
            assert_close(self.bench.read(output), expected, FORWARD_TOLERANCE)

    def slope(self, position, direction, upstream):
        """A finite difference with an imaginary step, which has no cancellation and so is exact."""
        values = list(self.values)
        key = repr(self.case.op), position, *(zlib.crc32(x.tobytes()) for x in (*values, direction, upstream))
        if key not in SLOPES:
            values[position] = values[position] + 1e-30j * direction
            SLOPES[key] = (self.expected(values)[0].imag * upstream).sum() / 1e-30
        return SLOPES[key]

    def check_gradient(self, position, gradient, upstream):
        """Checks a gradient along random directions, which weigh every element, and at the corners."""
        assert np.isfinite(gradient).all()
        scale = np.linalg.norm(gradient)
        for _ in range(3):
            direction = self.random.normal(size=gradient.shape)
            error = (gradient * direction).sum() - self.slope(position, direction, upstream)
            assert abs(error) <= GRADIENT_TOLERANCE * scale
        for corner in (0, -1):
            direction = np.zeros(gradient.shape)
            direction.flat[corner] = 1
            error = gradient.flat[corner] - self.slope(position, direction, upstream)
            assert abs(error) <= GRADIENT_TOLERANCE * np.abs(gradient).max()
