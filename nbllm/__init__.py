"""Fine-tune and score GGUF language models.

The names here are the public API; every submodule is internal. They load on first use, so that importing
nbllm does not import NumPy or Numba.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nbllm.errors import Cancel, NbllmError
from nbllm.settings import (
    ChoiceSettings,
    ConvertSettings,
    FinetuneSettings,
    GenerateSettings,
    InitSettings,
    MergeSettings,
    PerplexitySettings,
    TextSettings,
)

if TYPE_CHECKING:
    from nbllm.evaluation.choices import ChoiceResult, choice_accuracy
    from nbllm.evaluation.perplexity import perplexity
    from nbllm.evaluation.results import PerplexityResult
    from nbllm.evaluation.scores import Progress
    from nbllm.generation.generate import GenerateResult, generate
    from nbllm.hardware import devices
    from nbllm.inspection import tokenize
    from nbllm.training.finetune import finetune, plan_finetune
    from nbllm.training.outline import FinetunePlan
    from nbllm.training.result import FinetuneResult
    from nbllm.utilities import convert, init, merge

__all__ = [
    "Cancel",
    "ChoiceResult",
    "ChoiceSettings",
    "ConvertSettings",
    "FinetunePlan",
    "FinetuneResult",
    "FinetuneSettings",
    "GenerateResult",
    "GenerateSettings",
    "InitSettings",
    "MergeSettings",
    "NbllmError",
    "PerplexityResult",
    "PerplexitySettings",
    "Progress",
    "TextSettings",
    "choice_accuracy",
    "convert",
    "devices",
    "finetune",
    "generate",
    "init",
    "merge",
    "perplexity",
    "plan_finetune",
    "tokenize",
]

_MODULES = {
    "evaluation.perplexity": ("perplexity",),
    "evaluation.results": ("PerplexityResult",),
    "evaluation.choices": ("choice_accuracy", "ChoiceResult"),
    "generation.generate": ("generate", "GenerateResult"),
    "evaluation.scores": ("Progress",),
    "training.finetune": ("finetune", "plan_finetune"),
    "training.result": ("FinetuneResult",),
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
