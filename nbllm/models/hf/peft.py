"""How PEFT names and arranges the halves of an adapter."""

from dataclasses import replace

import numpy as np

from nbllm.dtypes import DType
from nbllm.formats.model_file import EMBEDDING, ModelFile
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.hf.counterpart import Link
from nbllm.models.hf.layouts import Layout
from nbllm.models.hf.settings import counterpart_of
from nbllm.models.hyperparameters import Hyperparameters

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


def adapter_links(base: ModelFile) -> dict[str, Link]:
    """By weight. A half of an adapter is never transposed, even where its weight is."""
    size = Hyperparameters(base)
    links = counterpart_of(size).links(size)
    return {f"{x.module}.weight": replace(x, layout=Layout(x.layout.rows, x.layout.of)) for x in links}


def endings_of(link: Link) -> tuple[str, str]:
    is_embedding = f"{link.module}.weight" == EMBEDDING
    return (
        (".lora_embedding_A", ".lora_embedding_B") if is_embedding else (".lora_A.weight", ".lora_B.weight")
    )


def transposed_if_embedding(link: Link, a: StoredTensor) -> StoredTensor:
    return Layout(transposed=f"{link.module}.weight" == EMBEDDING).to_gguf(a)


def times(tensor: StoredTensor, factor: float) -> StoredTensor:
    return StoredTensor(tensor.shape, DType.F32, lambda: tensor.floats() * np.float32(factor))
