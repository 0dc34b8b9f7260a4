"""One file per architecture, named as GGUF names it."""

import importlib
import pkgutil
from typing import Protocol, cast

from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import Blocks
from nbllm.models.hyperparameters import Hyperparameters


class Architecture(Protocol):
    """What each file here defines."""

    #: The values of `model_type` in a transformers config.json that import as this architecture.
    TRANSFORMERS_TYPES: tuple[str, ...]

    def forward(self, blocks: Blocks) -> Tensor:
        """The hidden state that goes to the output head."""

    def from_transformers(self, name: str, tensor: StoredTensor, size: Hyperparameters) -> StoredTensor:
        """A tensor in GGUF's layout, given its GGUF name and its values in transformers' layout."""


def architectures() -> dict[str, Architecture]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: cast(Architecture, importlib.import_module(f"{__name__}.{name}")) for name in names}


def architecture_of(model: ModelFile) -> Architecture:
    known = architectures()
    if model.architecture not in known:
        raise model.error(f"its architecture {model.architecture!r} is unknown. Known: {', '.join(known)}.")
    return known[model.architecture]
