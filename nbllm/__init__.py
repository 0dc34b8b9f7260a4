"""Fine-tune and score GGUF language models.

The names here are the public API; every submodule is internal. They load on first use, so that importing
nbllm does not import NumPy or Numba.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nbllm.errors import Cancel, NbllmError
from nbllm.progress import Progress
from nbllm.settings import (
    ChoiceSettings,
    ConvertSettings,
    EvaluateSettings,
    FinetuneSettings,
    GenerateSettings,
    InitSettings,
    MergeSettings,
    PerplexitySettings,
    QuantizeSettings,
    TextSettings,
)

if TYPE_CHECKING:
    from nbllm.evaluation.answers import EvaluateResult
    from nbllm.evaluation.choice_result import ChoiceResult
    from nbllm.evaluation.perplexity_result import PerplexityResult
    from nbllm.inference.loaded import LoadedModel
    from nbllm.jobs.choice_accuracy import choice_accuracy
    from nbllm.jobs.convert import convert
    from nbllm.jobs.devices import devices
    from nbllm.jobs.evaluate import evaluate
    from nbllm.jobs.finetune import finetune
    from nbllm.jobs.generate import GenerateResult, generate
    from nbllm.jobs.generate_replies import generate_replies
    from nbllm.jobs.info import info
    from nbllm.jobs.init import init
    from nbllm.jobs.load import load
    from nbllm.jobs.merge import merge
    from nbllm.jobs.perplexity import perplexity
    from nbllm.jobs.plan_finetune import FinetunePlan, plan_finetune
    from nbllm.jobs.quantize import quantize
    from nbllm.jobs.rescore import rescore
    from nbllm.jobs.tokenize import tokenize
    from nbllm.methods.result import FinetuneResult

__all__ = [
    "Cancel",
    "ChoiceResult",
    "ChoiceSettings",
    "ConvertSettings",
    "EvaluateResult",
    "EvaluateSettings",
    "FinetunePlan",
    "FinetuneResult",
    "FinetuneSettings",
    "GenerateResult",
    "GenerateSettings",
    "InitSettings",
    "LoadedModel",
    "MergeSettings",
    "NbllmError",
    "PerplexityResult",
    "PerplexitySettings",
    "Progress",
    "QuantizeSettings",
    "TextSettings",
    "choice_accuracy",
    "convert",
    "devices",
    "evaluate",
    "finetune",
    "generate",
    "generate_replies",
    "info",
    "init",
    "load",
    "merge",
    "perplexity",
    "plan_finetune",
    "quantize",
    "rescore",
    "tokenize",
]

#: The job that gives each result.
_JOBS = {
    "ChoiceResult": "choice_accuracy",
    "EvaluateResult": "evaluate",
    "FinetunePlan": "plan_finetune",
    "FinetuneResult": "finetune",
    "GenerateResult": "generate",
    "LoadedModel": "load",
    "PerplexityResult": "perplexity",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.jobs.{_JOBS.get(name, name)}"), name)


def __dir__() -> list[str]:
    return __all__
