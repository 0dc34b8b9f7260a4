"""The architectures, each in a file that is named as GGUF names it, with underscores for hyphens."""

import importlib
import pkgutil
from typing import Protocol, cast

from gguf import MODEL_ARCH_NAMES

from nbllm.formats.model_file import ModelFile
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import Blocks
from nbllm.models.counterparts.counterpart import Counterpart


class Architecture(Protocol):
    """The names that each architecture's file defines."""

    #: The linear layers that may have a bias.
    BIASED: tuple[str, ...]
    #: The forms in transformers. An import or an export takes the first that suits the model.
    COUNTERPARTS: tuple[Counterpart, ...]

    def forward(self, blocks: Blocks) -> Tensor:
        """Adds the model's layers to the graph, and returns the hidden state for the output head."""


def architectures() -> dict[str, Architecture]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in names}
    spellings = {name.replace("-", "_"): name for name in MODEL_ARCH_NAMES.values()}
    return {spellings.get(name, name): cast(Architecture, module) for name, module in modules.items()}


def architecture_of(model: ModelFile) -> Architecture:
    known = architectures()
    if model.architecture not in known:
        raise model.error(f"its architecture {model.architecture!r} is unknown. Known: {', '.join(known)}.")
    return known[model.architecture]
