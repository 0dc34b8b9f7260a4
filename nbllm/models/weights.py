"""Finds a graph's weights in the model's file and its adapters, and decides how each is held."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nbllm.dtypes import DECODED_TYPES, DType, Shape, byte_size
from nbllm.formats.adapter import HALVES, Adapter, Pair
from nbllm.formats.model_file import FOLDED_VECTORS, HEAD, ModelFile, stays_float32
from nbllm.formats.snapshot import content_digest
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.lora import pairs_of, replaced_tensors, with_pairs
from nbllm.models.parametrization import Dense, Frozen, Lora, NegativeExponential, Parametrization, Reader
from nbllm.units import format_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    """What is added to a model, and what of it trains."""

    adapters: Sequence[Adapter] = ()
    #: Names in the model's file or the first adapter's.
    trained: frozenset[str] = field(default_factory=frozenset)
    #: The type of the matrices that train, and of those whose stored type has no kernel.
    dtype: DType = DType.F32
    #: A vector that must stay negative trains as its logarithm. It did not in runs from older checkpoints.
    keeps_signs: bool = True

    @property
    def first_pair(self) -> Pair | None:
        """The pair whose rank and scale stand for the adapter's."""
        return next((pair for adapter in self.adapters for pair in adapter.pairs.values()), None)

    def adapter_digests(self) -> list[tuple[str, list[float]]]:
        """Each adapter's contents and scales."""
        return [
            (content_digest(x.file), [pair.scale for pair in x.pairs.values()] or [x.strength])
            for x in self.adapters
        ]


class Weights(Mapping[str, Tensor]):
    """The weights that have been asked for so far, by name."""

    def __init__(
        self, model: ModelFile, tuning: Tuning | None = None, shared: Mapping[str, Tensor] | None = None
    ) -> None:
        """`shared` has tensors that are in the program already, and so are not loaded again."""
        self.tuning = tuning or Tuning()
        self._replaced = replaced_tensors(model, self.tuning.adapters)
        self.model = replace(model, tensors=model.tensors | self._replaced) if self._replaced else model
        self._layers: dict[str, Parametrization] = {}
        self._tensors = dict(shared or {})
        self.unused = set(self.model.tensors)
        #: Those that are used just as they lie in the model's file.
        self.mapped: set[str] = set()
        #: For each half of an adapter, the name of the weight that it changes.
        self.adapted: dict[str, str] = {}

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def trained(self) -> list[Tensor]:
        return [tensor for layer in self._layers.values() for tensor in layer.parameters()]

    @property
    def trainable_parameters(self) -> int:
        return sum(tensor.size for tensor in self.trained)

    def export(self, read: Reader) -> dict[str, StoredTensor]:
        """What has trained, as the model's file or the adapter's is to hold it."""
        return {name: x for layer in self._layers.values() for name, x in layer.export(read).items()}

    def stored(self, name: str, shape: Shape) -> StoredTensor:
        model = self.model
        stored = model.tensors.get(name)
        if stored is None:
            hint = "" if model.tensors else " It holds only a vocabulary."
            raise model.error(f"the tensor {name} is missing.{hint}")
        if stored.shape != shape:
            raise model.error(
                f"{name} has the shape {list(stored.shape)}; its metadata implies {list(shape)}."
            )
        self.unused.discard(name)
        return stored

    def plain(self, name: str, *shape: int) -> Frozen:
        """The weight as one tensor. The head needs that, since its product is fused with the loss."""
        stored = self.stored(name, shape)
        if name == HEAD and (pairs := pairs_of(name, self.tuning.adapters)):
            plain = self._hold(name, with_pairs(name, stored, pairs))
        else:
            plain = self._hold(name, stored)
            if plain.weight.dtype is stored.dtype and not plain.parameters() and name not in self._replaced:
                self.mapped.add(name)
        self._layers.setdefault(name, plain)
        return plain

    def take(self, name: str, *shape: int) -> Tensor:
        return self.plain(name, *shape).weight

    def negative(self, name: str, *shape: int) -> Frozen:
        """A vector that must stay below zero. One that has crossed zero already has no logarithm to train."""
        stored = self.stored(name, shape)
        if name not in self.tuning.trained or not self.tuning.keeps_signs or not (stored.floats() < 0).all():
            return self.plain(name, *shape)
        logarithms = StoredTensor.of(np.log(-stored.floats().astype(np.float64)))
        self._layers[name] = vector = NegativeExponential(self._hold(name, logarithms).weight, stored.shape)
        return vector

    def layer(self, name: str, *shape: int) -> Parametrization:
        """The weight, with every adapter that has a pair for it."""
        layer: Parametrization = self.plain(name, *shape)
        for number, adapter in enumerate(self.tuning.adapters):
            if pair := adapter.pairs.get(name):
                a, b = (name + end + (f".{number}" if number else "") for end in HALVES)
                self.adapted[a] = self.adapted[b] = name
                layer = Lora(layer, self._hold(a, pair.a), self._hold(b, pair.b), pair.scale)
        self._layers[name] = layer
        return layer

    def borrow(self, name: str, weight: Tensor, owner: "Weights") -> None:
        """Adds another model's weight, under a name that says which layer it goes with."""
        self._tensors[name] = weight
        if weight.name in owner.mapped:
            self.mapped.add(name)

    def _hold(self, name: str, stored: StoredTensor) -> Frozen:
        shape = stored.shape
        if name.endswith(FOLDED_VECTORS):
            stored = stored.as_type(DType.F32).refolded((math.prod(shape),))
        elif stays_float32(name, stored.shape):
            stored = stored.as_type(DType.F32)
        elif name in self.tuning.trained or stored.dtype not in DECODED_TYPES:
            stored = stored.as_type(self.tuning.dtype)
        weight = self._tensor(name, stored)
        return Dense(weight, shape) if name in self.tuning.trained else Frozen(weight)

    def _tensor(self, name: str, stored: StoredTensor) -> Tensor:
        if len(stored.shape) == 3:  # the graph has the experts' matrices one below the other
            stored = stored.reshaped((stored.shape[0] * stored.shape[1], stored.shape[2]))
        return self._tensors.setdefault(
            name, Tensor(name, stored.shape, stored.dtype, Role.WEIGHT, stored.load)
        )


def note_widened_types(model: ModelFile, dtype: DType = DType.F32) -> None:
    if widened := [tensor for tensor in model.tensors.values() if tensor.dtype not in DECODED_TYPES]:
        log.info(
            "No kernel reads %s, so the gguf package widens those tensors to %s, which takes %s.",
            " or ".join(sorted({tensor.dtype.name for tensor in widened})),
            dtype.name,
            format_bytes(sum(byte_size(tensor.shape, dtype) for tensor in widened)),
        )
