"""The buffer types in ordinary host memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nbllm import host
from nbllm.dtypes import Array, view_as
from nbllm.graph.tensor import Tensor
from nbllm.runtime.backend import ALIGNMENT

#: Loading a weight is mostly page faults, which a few threads take side by side.
COPIERS, LARGE_BYTES = min(4, host.default_threads()), 2**20


class HostBuffer:
    alignment = ALIGNMENT

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def allocate(self, size: int) -> Array:
        # One large array, for which NumPy asks the system for huge pages.
        raw = np.zeros(size + ALIGNMENT, np.uint8)
        return raw[-raw.ctypes.data % ALIGNMENT :][:size]

    def view(self, arena: Array, offset: int, tensor: Tensor) -> Array:
        return view_as(arena[offset : offset + tensor.nbytes], tensor.shape, tensor.dtype)

    def write(self, target: Array, values: Array) -> None:
        if target.nbytes < LARGE_BYTES or target.shape != values.shape:
            np.copyto(target, values)
            return
        with ThreadPoolExecutor(COPIERS) as pool:
            list(pool.map(np.copyto, np.array_split(target, COPIERS), np.array_split(values, COPIERS)))

    def read(self, source: Array) -> Array:
        return source


CPU = HostBuffer("CPU")
#: Weights used where they lie, in the model's memory-mapped file. It has no arena and is read-only.
CPU_MAPPED = HostBuffer("CPU_Mapped")
