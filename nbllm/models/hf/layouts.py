"""How a module's weight and bias are arranged in transformers, where that differs from GGUF."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbllm.dtypes import Array, DType, Shape
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.hyperparameters import Hyperparameters


@dataclass(frozen=True, eq=False)
class Layout:
    #: For each row in GGUF, the row in transformers.
    rows: Array | None = None
    #: The rows of transformers' tensor, if it holds other modules too.
    of: int = 0
    transposed: bool = False
    #: GGUF's values are larger by this.
    offset: float = 0
    #: transformers scales each row to length one as it runs, and GGUF stores the result.
    unit_rows: bool = False
    #: For each column in GGUF, the column in transformers.
    columns: Array | None = None
    #: transformers has a convolution as (channels, 1, taps).
    has_middle_axis: bool = False
    #: transformers has log(−x) where GGUF has x.
    is_log_of_negation: bool = False

    @property
    def height(self) -> int | None:
        return None if self.rows is None else self.of or len(self.rows)

    def fits(self, shape: Shape) -> bool:
        """That of transformers' tensor."""
        if self.has_middle_axis and (len(shape) != 3 or shape[1] != 1):
            return False
        has_columns = self.columns is None or shape[1:] == self.columns.shape
        return bool(shape) and self.height in (None, shape[0]) and has_columns

    def _turned(self, tensor: StoredTensor) -> StoredTensor:
        if not self.transposed:
            return tensor
        return StoredTensor(tensor.shape[::-1], tensor.dtype, lambda: np.ascontiguousarray(tensor.load().T))

    def to_gguf(self, tensor: StoredTensor) -> StoredTensor:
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
    """Rows that have that length already keep their bits."""
    lengths = np.linalg.norm(piece, axis=1, keepdims=True)
    return np.asarray(piece / np.where(abs(lengths - 1) < 1e-6, 1, np.maximum(lengths, 1e-12)), np.float32)


def from_gguf(parts: Sequence[tuple[Layout, StoredTensor]]) -> StoredTensor:
    """One of transformers' tensors, from the GGUF tensors that it holds. They have one float type."""
    layout, first = parts[0]
    if layout.offset:
        return StoredTensor(first.shape, DType.F32, lambda: first.floats() - np.float32(layout.offset))
    if layout.height is None:
        columns = None if layout.columns is None else layout.columns.argsort()
        if layout.has_middle_axis:
            return first.reshaped((first.shape[0], 1, first.shape[1]))
        return layout._turned(_with_columns(first, columns))
    shape: Shape = (layout.height, *first.shape[1:])

    def load() -> Array:
        loaded = [tensor.load() for _, tensor in parts]
        whole = np.zeros(shape, loaded[0].dtype)
        for (each, _), values in zip(parts, loaded, strict=True):
            whole[each.rows] = values
        return np.log(-whole.astype(np.float64)).astype(np.float32) if layout.is_log_of_negation else whole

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
    """For modules that transformers has one below the other."""
    total = len(modules) * height
    return {name: Layout(at * height + np.arange(height), total) for at, name in enumerate(modules)}
