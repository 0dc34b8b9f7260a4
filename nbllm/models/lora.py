"""Starts adapters, and folds them into their model. `parametrization.Lora` applies them."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.gemm.matmul import bind_matmul, matmul_scratch
from nbllm.dtypes import Array, DType
from nbllm.formats.adapter import Adapter, adapter_for, new_adapter_file, pair_shapes
from nbllm.formats.chat_format import ChatFormat
from nbllm.formats.model_file import EMBEDDING, ModelFile
from nbllm.formats.stored_tensor import StoredTensor, piece_rows


def new_adapter(base: ModelFile, targets: Iterable[str], rank: int, alpha: float, seed: int) -> Adapter:
    """Starts an adapter with one half random and the other zero, as PEFT does, so nothing changes yet."""

    def halves(name: str) -> tuple[StoredTensor, StoredTensor]:
        a, b = pair_shapes(name, base.tensors[name].shape, rank)

        def draw() -> Array:
            generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
            limit = a[-1] ** -0.5
            return generator.uniform(-limit, limit, a).astype(np.float32)

        random_half = StoredTensor(a, DType.F32, draw)
        zero_half = StoredTensor(b, DType.F32, lambda: np.zeros(b, np.float32))
        return random_half, zero_half

    return adapter_for(base, new_adapter_file(base, {name: halves(name) for name in targets}, alpha))


def factors_of(name: str, adapters: Sequence[Adapter]) -> tuple[Array, Array]:
    """Returns the two matrices whose product the adapters add to a tensor. A mixture has two for each expert.

    The products of all the pairs are one product of their halves, laid side by side.
    """
    pairs = [adapter.pairs[name] for adapter in adapters if name in adapter.pairs]
    with np.errstate(over="ignore", invalid="ignore"):  # the writer refuses what is not finite
        halves = [(pair.a.floats(), pair.b.floats() * np.float32(pair.scale)) for pair in pairs]
    left = np.concatenate([a if name == EMBEDDING else b for a, b in halves], axis=-1)
    right = np.concatenate([b.T if name == EMBEDDING else a for a, b in halves], axis=-2)
    return left.reshape(-1, *left.shape[-2:]), np.ascontiguousarray(right).reshape(-1, *right.shape[-2:])


def merged(base: ModelFile, name: str, adapters: Sequence[Adapter]) -> StoredTensor:
    """Returns one of the base's tensors with the adapters folded in, as float32."""
    weight = base.tensors[name]

    def stream() -> Iterator[Array]:
        cpu = CpuBackend()
        scratch = [np.zeros(shape, np.float32) for shape in matmul_scratch(None, cpu.workers)]
        left, by_expert = factors_of(name, adapters)
        height, rank = left.shape[-2:]
        left = left.reshape(-1, rank)
        for rows, piece in zip(piece_rows(weight.shape), weight.float_pieces(), strict=True):
            result = np.array(piece)
            for expert in range(rows.start // height, rows[-1] // height + 1):
                own = slice(max(0, expert * height - rows.start), (expert + 1) * height - rows.start)
                factor = left[rows.start : rows.stop][own]
                cpu.run([bind_matmul(result[own], factor, by_expert[expert], scratch, addend=result[own])])
            yield result

    return StoredTensor.streamed(weight.shape, DType.F32, stream)


def chat_format_of(model: ModelFile, adapters: Sequence[Adapter]) -> ChatFormat:
    return ChatFormat.of_model(model).with_adapters(adapter.file for adapter in adapters)


def merged_tensors(base: ModelFile, adapters: Sequence[Adapter]) -> dict[str, StoredTensor]:
    """Returns the tensors that the adapters change, with the adapters folded in."""
    return {name: merged(base, name, adapters) for adapter in adapters for name in adapter.pairs}
