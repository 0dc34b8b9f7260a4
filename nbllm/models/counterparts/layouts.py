"""The arrangement of tensors in transformers, where that differs from GGUF.

A `Layout` describes one module's weight and bias. `FusedExperts` describes a mixture, for which
transformers 5 has all of a block's experts in two parameters: gate_up_proj and down_proj.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nbllm.dtypes import Array, DType, Shape
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.hyperparameters import Hyperparameters


@dataclass(frozen=True, eq=False)
class Layout:
    #: The row in transformers of each row in GGUF.
    rows: Array | None = None
    #: The rows of transformers' tensor, if it holds other modules too.
    of: int = 0
    transposed: bool = False
    #: GGUF's values are larger by this.
    offset: float = 0
    #: transformers scales each row to length one as it runs, and GGUF stores the result.
    unit_rows: bool = False
    #: The column in transformers of each column in GGUF.
    columns: Array | None = None
    #: transformers has a convolution as (channels, 1, taps).
    has_middle_axis: bool = False
    #: transformers has log(−x) where GGUF has x.
    is_log_of_negation: bool = False
    #: GGUF's shape for what transformers has as a vector.
    folded: Shape = ()

    @property
    def height(self) -> int | None:
        return None if self.rows is None else self.of or len(self.rows)

    def fits(self, shape: Shape) -> bool:
        """Tells whether a tensor of transformers with this shape can have this layout."""
        if self.has_middle_axis and len(shape) > 1 and (len(shape) != 3 or shape[1] != 1):
            return False
        if self.folded and shape != (math.prod(self.folded),):
            return False
        has_columns = self.columns is None or shape[1:] == self.columns.shape
        return bool(shape) and self.height in (None, shape[0]) and has_columns

    def _turned(self, tensor: StoredTensor) -> StoredTensor:
        if not self.transposed:
            return tensor
        return StoredTensor(tensor.shape[::-1], tensor.dtype, lambda: np.ascontiguousarray(tensor.load().T))

    def to_gguf(self, tensor: StoredTensor) -> StoredTensor:
        if self.folded:
            return replace(self, folded=()).to_gguf(tensor).refolded(self.folded)
        turned = _with_columns(self._turned(tensor), self.columns)
        rows = self.rows
        if self.has_middle_axis:
            turned = turned.reshaped(turned.shape[::2])
        if self.is_log_of_negation:
            turned = StoredTensor.of(-np.exp(turned.floats().astype(np.float64)))
        if rows is not None:
            return StoredTensor((len(rows), *turned.shape[1:]), turned.dtype, lambda: turned.load()[rows])
        if self.offset:
            return StoredTensor(turned.shape, DType.F32, lambda: turned.floats() + np.float32(self.offset))
        if self.unit_rows:
            return StoredTensor.streamed(
                turned.shape, DType.F32, lambda: map(_unit_rows, turned.float_pieces())
            )
        return turned


def _with_columns(tensor: StoredTensor, columns: Array | None) -> StoredTensor:
    if columns is None:
        return tensor
    return StoredTensor(tensor.shape, tensor.dtype, lambda: np.take(tensor.load(), columns, axis=1))


def _unit_rows(piece: Array) -> Array:
    """Scales rows to length one. Rows that have that length already keep their bits."""
    lengths = np.linalg.norm(piece, axis=1, keepdims=True)
    divisors = np.where(abs(lengths - 1) < 1e-6, 1, np.maximum(lengths, 1e-12))
    return np.asarray(piece / divisors, np.float32)


def from_gguf(parts: Sequence[tuple[Layout, StoredTensor]]) -> StoredTensor:
    """Builds one of transformers' tensors from the GGUF tensors that it holds, all of one float type."""
    layout, first = parts[0]
    if layout.folded:
        return from_gguf([(replace(layout, folded=()), first.refolded((math.prod(first.shape),)))])
    if layout.offset:
        return StoredTensor(first.shape, DType.F32, lambda: first.floats() - np.float32(layout.offset))
    if layout.height is None:
        columns = None if layout.columns is None else layout.columns.argsort()
        if layout.has_middle_axis and len(first.shape) > 1:  # a bias has none
            return first.reshaped((first.shape[0], 1, first.shape[1]))
        return layout._turned(_with_columns(first, columns))
    shape: Shape = (layout.height, *first.shape[1:])

    def load() -> Array:
        loaded = [tensor.load() for _, tensor in parts]
        whole = np.zeros(shape, loaded[0].dtype)
        for (each, _), values in zip(parts, loaded, strict=True):
            whole[each.rows] = values
        if layout.is_log_of_negation:
            return np.log(-whole.astype(np.float64)).astype(np.float32)
        return whole

    joined = StoredTensor(shape, first.dtype, load)
    return joined.reshaped((shape[0], 1, shape[1])) if layout.has_middle_axis else layout._turned(joined)


def neighbours_from_halves(heads: int, head_size: int) -> Array:
    """transformers rotates row i of a head with i + D/2. Some GGUFs make the two neighbours."""
    return np.arange(heads * head_size).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def rotating_neighbours(size: Hyperparameters) -> dict[str, Layout]:
    return {
        "attn_q": Layout(neighbours_from_halves(size.heads, size.head_size)),
        "attn_k": Layout(neighbours_from_halves(size.kv_heads, size.head_size)),
    }


def parts_from_groups(size: Hyperparameters) -> Array:
    """transformers has each KV head's queries, key and value together. GGUF has all queries first."""
    rows = np.arange((size.heads + 2 * size.kv_heads) * size.head_size)
    groups = rows.reshape(size.kv_heads, -1, size.head_size)
    return np.concatenate([groups[:, :-2], groups[:, -2], groups[:, -1]], axis=None)


def stacked(height: int, *modules: str) -> dict[str, Layout]:
    """Lays out modules that transformers has one below the other."""
    total = len(modules) * height
    return {name: Layout(at * height + np.arange(height), total) for at, name in enumerate(modules)}


#: The parts of each parameter, in the order in which the module declares the parameters.
PARAMETERS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def gguf_module(block: int, *parts: str) -> str:
    return f"blk.{block}.ffn_{'_'.join(parts)}_exps"


def matrix_shape(size: Hyperparameters, parameter: str) -> tuple[int, int]:
    """Returns the numbers of outputs and inputs of one expert's matrix."""
    hidden = size.expert_width
    return (size.width, hidden) if parameter == "down_proj" else (2 * hidden, size.width)


def turned(tensor: StoredTensor) -> StoredTensor:
    """Transposes each expert's matrix. The result loads as a view."""
    count, rows, columns = tensor.shape
    return StoredTensor((count, columns, rows), tensor.dtype, lambda: tensor.load().swapaxes(1, 2))


def from_mxfp4(blocks: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """transformers has neighbours in a byte, and the scales apart. GGUF has values 16 apart in a byte."""

    def repacked(pairs: Array, exponents: Array) -> Array:
        nibbles = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*exponents.shape, 32)
        fields = exponents[..., None], nibbles[..., :16] | nibbles[..., 16:] << 4
        return np.concatenate(fields, axis=-1).reshape(len(pairs), -1)

    def load() -> Array:
        return np.stack(list(map(repacked, blocks.load(), scales.load())))

    return StoredTensor((*scales.shape[:-1], 32 * scales.shape[-1]), DType.MXFP4, load)


@dataclass(frozen=True)
class FusedExperts:
    #: The module's name within a block.
    module: str = "mlp.experts"
    #: The parameters are (experts, inputs, outputs).
    is_transposed: bool = False
    #: The outputs of the gate and of the up matrix take turns, where otherwise the gate's come first.
    is_interleaved: bool = False
    may_be_mxfp4: bool = False

    def rows(self, part: int, parts: int, outputs: int) -> slice:
        """Returns the rows of one part among a parameter's outputs."""
        height = outputs // parts
        return slice(part, None, parts) if self.is_interleaved else slice(part * height, (part + 1) * height)

    def split(self, tensor: StoredTensor, parts: int) -> list[StoredTensor]:
        """Splits a tensor, whose first two axes are the experts and their outputs, into its parts."""
        count, outputs, *rest = tensor.shape

        def part(rows: slice) -> StoredTensor:
            shape = (count, outputs // parts, *rest)
            return StoredTensor(shape, tensor.dtype, lambda: np.ascontiguousarray(tensor.load()[:, rows]))

        return [part(self.rows(number, parts, outputs)) for number in range(parts)]

    def joined(self, parts: list[StoredTensor]) -> StoredTensor:
        """Joins parts of one float type into a fused parameter, undoing `split`."""
        count, height, *rest = parts[0].shape
        shape = (count, len(parts) * height, *rest)

        def load() -> Array:
            axis = 2 if self.is_interleaved else 1
            return np.stack([part.load() for part in parts], axis).reshape(shape)

        return StoredTensor(shape, parts[0].dtype, load)
