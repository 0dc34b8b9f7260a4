"""Runs a graph's nodes straight on a back end, with every array fenced in by guard values."""

import numpy as np

from nbllm.dtypes import element_of
from nbllm.graph.tensor import Tensor

GUARD_BYTES = 256
POISON = 0xFF  # as float32 or float16, a NaN: whatever reads it spoils a result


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

    def run(self, nodes):
        for node in nodes:
            assert self.backend.refusal(node) is None
            arrays = [self.array(tensor) for tensor in (*node.tensors, *self.backend.scratch(node))]
            before = [self.read(tensor).tobytes() for tensor in node.inputs]
            self.backend.run([self.backend.bind(node, arrays)])
            assert [self.read(tensor).tobytes() for tensor in node.inputs] == before, "an input changed"
        for tensor, fenced in self.arenas:
            raw = self.memory.read(fenced).view(np.uint8)
            guards = np.concatenate([raw[:GUARD_BYTES], raw[GUARD_BYTES + tensor.nbytes :]])
            assert (guards == POISON).all(), f"a kernel wrote outside {tensor}"


def assert_close(actual, expected, tolerance):
    """By the worst element, relative to the largest expected one, so that one bad edge cannot hide."""
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()
