"""transformers 5 has all of a block's experts in two parameters: gate_up_proj and down_proj."""

from dataclasses import dataclass

import numpy as np

from nbllm.dtypes import Array, DType
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.hyperparameters import Hyperparameters

#: The parts of each parameter, in the order in which the module declares the parameters.
PARAMETERS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def gguf_module(block: int, *parts: str) -> str:
    return f"blk.{block}.ffn_{'_'.join(parts)}_exps"


def matrix_shape(size: Hyperparameters, parameter: str) -> tuple[int, int]:
    """One expert's outputs and inputs."""
    hidden = size.expert_width
    return (size.width, hidden) if parameter == "down_proj" else (2 * hidden, size.width)


def turned(tensor: StoredTensor) -> StoredTensor:
    """With each expert's matrix transposed. It loads as a view."""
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
    #: Within a block.
    module: str = "mlp.experts"
    #: The parameters are (experts, inputs, outputs).
    is_transposed: bool = False
    #: The outputs of the gate and of the up matrix take turns, where otherwise the gate's come first.
    is_interleaved: bool = False
    may_be_mxfp4: bool = False

    def rows(self, part: int, parts: int, outputs: int) -> slice:
        """Those of one part, among a parameter's outputs."""
        height = outputs // parts
        return slice(part, None, parts) if self.is_interleaved else slice(part * height, (part + 1) * height)

    def split(self, tensor: StoredTensor, parts: int) -> list[StoredTensor]:
        """The tensor's first two axes are the experts and their outputs."""
        count, outputs, *rest = tensor.shape

        def part(rows: slice) -> StoredTensor:
            shape = (count, outputs // parts, *rest)
            return StoredTensor(shape, tensor.dtype, lambda: np.ascontiguousarray(tensor.load()[:, rows]))

        return [part(self.rows(number, parts, outputs)) for number in range(parts)]

    def joined(self, parts: list[StoredTensor]) -> StoredTensor:
        """The reverse. They have one float type."""
        count, height, *rest = parts[0].shape
        shape = (count, len(parts) * height, *rest)

        def load() -> Array:
            axis = 2 if self.is_interleaved else 1
            return np.stack([part.load() for part in parts], axis).reshape(shape)

        return StoredTensor(shape, parts[0].dtype, load)
