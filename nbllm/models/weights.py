"""Finds a graph's weights in the model's file and its adapters, and decides how each is held."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nbllm.dtypes import DECODED_TYPES, DType, Shape
from nbllm.formats.adapter import HALVES, Adapter, Pair
from nbllm.formats.model_file import HEAD, ModelFile, stays_float32
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.lora import merged


@dataclass(frozen=True)
class Tuning:
    """What is added to a model, and what of it trains."""

    adapters: Sequence[Adapter] = ()
    #: Names in the model's file or the first adapter's.
    trained: frozenset[str] = field(default_factory=frozenset)
    #: The type of the matrices that train, and of those whose stored type has no kernel.
    dtype: DType = DType.F32

    @property
    def first_pair(self) -> Pair | None:
        """Its rank and scale stand for the adapter's."""
        return next((pair for adapter in self.adapters for pair in adapter.pairs.values()), None)


class Weights(Mapping[str, Tensor]):
    """The weights that have been asked for so far, by name."""

    def __init__(self, model: ModelFile, tuning: Tuning) -> None:
        self._model, self._tuning = model, tuning
        self._tensors: dict[str, Tensor] = {}
        self.unused = set(model.tensors)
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
        return [tensor for name, tensor in self.items() if name in self._tuning.trained]

    def stored(self, name: str, shape: Shape) -> StoredTensor:
        model = self._model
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

    def take(self, name: str, *shape: int) -> Tensor:
        stored = self.stored(name, shape)
        if name == HEAD and any(name in adapter.pairs for adapter in self._tuning.adapters):
            # The head's product is fused with the loss, which leaves no place for a second one.
            return self._hold(name, merged(self._model, name, self._tuning.adapters))
        tensor = self._hold(name, stored)
        if tensor.dtype is stored.dtype and name not in self._tuning.trained:
            self.mapped.add(name)
        return tensor

    def borrow(self, name: str, weight: Tensor, owner: "Weights") -> None:
        """Adds another model's weight, under a name that says which layer it goes with."""
        self._tensors[name] = weight
        self.mapped.update([name] * (weight.name in owner.mapped))

    def pairs(self, name: str) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Each adapter's halves and scale for a weight."""
        for number, adapter in enumerate(self._tuning.adapters):
            if pair := adapter.pairs.get(name):
                a, b = (name + end + (f".{number}" if number else "") for end in HALVES)
                self.adapted[a] = self.adapted[b] = name
                yield self._hold(a, pair.a), self._hold(b, pair.b), pair.scale

    def _hold(self, name: str, stored: StoredTensor) -> Tensor:
        if stays_float32(name, stored.shape):
            stored = stored.as_type(DType.F32)
        elif name in self._tuning.trained or stored.dtype not in DECODED_TYPES:
            stored = stored.as_type(self._tuning.dtype)
        if len(stored.shape) == 3:  # the graph has the experts' matrices one below the other
            stored = stored.reshaped((stored.shape[0] * stored.shape[1], stored.shape[2]))
        return self._tensors.setdefault(
            name, Tensor(name, stored.shape, stored.dtype, Role.WEIGHT, stored.load)
        )
