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
    """By weight."""
    size = Hyperparameters(base)
    links = counterpart_of(size).links(size)
    return {f"{link.module}.weight": link for link in links if ".weight" in link.endings}


def halves_of(link: Link) -> tuple[Link, Link]:
    """A has the weight's columns and B its rows. Neither is transposed where the weight is."""
    is_embedding = f"{link.module}.weight" == EMBEDDING
    a, b = (f".lora_embedding_{half}" if is_embedding else f".lora_{half}.weight" for half in "AB")
    return (
        replace(link, layout=Layout(columns=link.layout.columns, transposed=is_embedding), endings=(a,)),
        replace(link, layout=Layout(link.layout.rows, link.layout.of), endings=(b,)),
    )


def times(tensor: StoredTensor, factor: float) -> StoredTensor:
    return StoredTensor(tensor.shape, DType.F32, lambda: tensor.floats() * np.float32(factor))
