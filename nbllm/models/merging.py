"""A model with its adapters folded in, and what Ollama needs to serve a result."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from nbllm.formats.adapter import Adapter
from nbllm.formats.file_types import with_tensors
from nbllm.formats.model_file import ModelFile
from nbllm.formats.ollama.modelfile import modelfile_text
from nbllm.formats.rounding_loss import RoundingLoss
from nbllm.models.lora import merged
from nbllm.text.tokenizer import Tokenizer


def merged_model(
    file: ModelFile, adapters: Sequence[Adapter], file_type: str | None, loss: RoundingLoss
) -> tuple[ModelFile, str]:
    """Also gives the type of the changed tensors. `loss` is filled as the model is written."""
    tuned = {name: merged(file, name, adapters) for adapter in adapters for name in adapter.pairs}
    own_type = statistics.mode(file.tensors[name].dtype for name in tuned).name.lower()
    file_type = file_type or ("q8_0" if file.is_quantized else own_type)
    return loss.watching(with_tensors(file, tuned, file_type), file, tuned), file_type


def modelfile_for(base: ModelFile, result: Path, modelfile: Path) -> str:
    """Its text. Making it before the work finds what a Modelfile cannot say."""
    if base.serving:
        return modelfile_text(modelfile, result, base.serving, ())
    tokenizer = Tokenizer(base)
    stops = [tokenizer.spell(each).decode(errors="ignore") for each in sorted(tokenizer.end_ids)]
    return modelfile_text(modelfile, result, None, list(filter(None, stops)))
