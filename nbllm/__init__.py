"""Fine-tune and score GGUF language models.

The names here are the public API; every submodule is internal. They load on first use, so that importing
nbllm does not import NumPy or Numba.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nbllm.errors import Cancel, NbllmError
from nbllm.settings import (
    ConvertSettings,
    FinetuneSettings,
    InitSettings,
    MergeSettings,
    PerplexitySettings,
    TextSettings,
)

if TYPE_CHECKING:
    from nbllm.evaluation.perplexity import PerplexityResult, perplexity
    from nbllm.evaluation.scores import Progress
    from nbllm.hardware import devices
    from nbllm.inspection import tokenize
    from nbllm.training.finetune import FinetuneResult, finetune, plan_finetune
    from nbllm.training.outline import FinetunePlan
    from nbllm.utilities import convert, init, merge

__all__ = [
    "Cancel",
    "ConvertSettings",
    "FinetunePlan",
    "FinetuneResult",
    "FinetuneSettings",
    "InitSettings",
    "MergeSettings",
    "NbllmError",
    "PerplexityResult",
    "PerplexitySettings",
    "Progress",
    "TextSettings",
    "convert",
    "devices",
    "finetune",
    "init",
    "merge",
    "perplexity",
    "plan_finetune",
    "tokenize",
]

_MODULES = {
    "evaluation.perplexity": ("perplexity", "PerplexityResult"),
    "evaluation.scores": ("Progress",),
    "training.finetune": ("finetune", "plan_finetune", "FinetuneResult"),
    "training.outline": ("FinetunePlan",),
    "hardware": ("devices",),
    "utilities": ("convert", "init", "merge"),
    "inspection": ("tokenize",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
