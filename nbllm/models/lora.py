"""Starts adapters, and folds them into their model. `parametrization.Lora` applies them."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.gemm.choice import bind_matmul
from nbllm.backends.cpu.gemm.matmul import matmul_scratch
from nbllm.dtypes import Array, DType
from nbllm.formats.adapter import Adapter, Pair, adapter_for, new_adapter_file, pair_shapes, with_own_head
from nbllm.formats.chat_format import ChatFormat
from nbllm.formats.model_file import EMBEDDING, HEAD, ModelFile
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


def pairs_of(name: str, adapters: Sequence[Adapter]) -> list[Pair]:
    return [adapter.pairs[name] for adapter in adapters if name in adapter.pairs]


def factors_of(name: str, pairs: Sequence[Pair]) -> tuple[Array, Array]:
    """Returns the two matrices whose product the pairs add to a tensor. A mixture has two for each expert.

    The products of all the pairs are one product of their halves, laid side by side.
    """
    with np.errstate(over="ignore", invalid="ignore"):  # the writer refuses what is not finite
        halves = [(pair.a.floats(), pair.b.floats() * np.float32(pair.scale)) for pair in pairs]
    left = np.concatenate([a if name == EMBEDDING else b for a, b in halves], axis=-1)
    right = np.concatenate([b.T if name == EMBEDDING else a for a, b in halves], axis=-2)
    return left.reshape(-1, *left.shape[-2:]), np.ascontiguousarray(right).reshape(-1, *right.shape[-2:])


def with_pairs(name: str, weight: StoredTensor, pairs: Sequence[Pair]) -> StoredTensor:
    """Returns a tensor with the pairs folded in, as float32."""

    def stream() -> Iterator[Array]:
        cpu = CpuBackend()
        scratch = [np.zeros(shape, np.float32) for shape in matmul_scratch(None, cpu.workers)]
        left, by_expert = factors_of(name, pairs)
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


def _blended(own: StoredTensor, replacements: Sequence[tuple[StoredTensor, float]]) -> StoredTensor:
    """Adds up what each replacement changes, times its strength."""
    tensors, strengths = zip(*replacements, strict=True)
    if strengths == (1,):
        return replacements[0][0]

    def stream() -> Iterator[Array]:
        for first, *others in zip(*(each.float_pieces() for each in (own, *tensors)), strict=True):
            yield first + sum(
                np.float32(x) * (other - first) for x, other in zip(strengths, others, strict=True)
            )

    return StoredTensor.streamed(own.shape, DType.F32, stream)


def with_head_for(base: ModelFile, adapters: Sequence[Adapter]) -> ModelFile:
    return with_own_head(base, any(HEAD in adapter.whole for adapter in adapters))


def replaced_tensors(base: ModelFile, adapters: Sequence[Adapter]) -> dict[str, StoredTensor]:
    """Returns the tensors that adapters from PEFT replace, without their pairs."""
    own = with_head_for(base, adapters).tensors
    return {
        name: _blended(own[name], [(x.whole[name], x.strength) for x in adapters if name in x.whole])
        for adapter in adapters
        for name in adapter.whole
    }


def merged_tensors(base: ModelFile, adapters: Sequence[Adapter]) -> dict[str, StoredTensor]:
    """Returns the tensors that the adapters change, with the adapters folded in."""
    replaced = {name: x.as_type(DType.F32) for name, x in replaced_tensors(base, adapters).items()}
    tensors = base.tensors | replaced
    names = [name for adapter in adapters for name in adapter.pairs]
    return replaced | {name: with_pairs(name, tensors[name], pairs_of(name, adapters)) for name in names}
