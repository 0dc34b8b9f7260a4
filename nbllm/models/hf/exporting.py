"""Lays a GGUF out as a folder that transformers loads."""

import logging
from collections import defaultdict
from collections.abc import Iterator

from nbllm.dtypes import DType
from nbllm.formats.huggingface import Folder, as_json
from nbllm.formats.model_file import ROPE_FACTORS, ModelFile, stays_float32
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.hf.counterpart import Link
from nbllm.models.hf.layouts import from_gguf
from nbllm.models.hf.settings import counterpart_of, write_settings
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.text.exporting import export_vocabulary

log = logging.getLogger(__name__)

_TORCH_TYPES = {DType.F32: "float32", DType.F16: "float16", DType.BF16: "bfloat16"}


def by_source(link: Link, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """transformers saves each expert's matrix by itself."""

    def of_expert(number: int) -> StoredTensor:
        return StoredTensor(tensor.shape[1:], tensor.dtype, lambda: tensor.load()[number])

    for number, source in enumerate(link.sources):
        yield source, of_expert(number) if link.has_experts else tensor


def export_model(model: ModelFile, dtype: DType) -> Folder:
    """Matrices become `dtype`. Vectors stay float32, so that nothing of them is lost."""
    size = Hyperparameters(model)
    counterpart = counterpart_of(size)
    config = write_settings(counterpart, size)
    parts, left = defaultdict(list), {name for name in model.tensors if not name.startswith(ROPE_FACTORS)}
    for link in counterpart.links(size):
        for ending in link.endings:
            if tensor := model.tensors.get(link.module + ending):
                left.remove(link.module + ending)
                if link.layout.is_log_of_negation and not (tensor.floats() < 0).all():
                    raise model.error(
                        f"{link.module} is not all negative, which transformers cannot express."
                    )
                own_type = DType.F32 if stays_float32(link.module + ending, tensor.shape) else dtype
                for source, part in by_source(link, tensor):
                    parts[source + ending].append((link.layout, part.as_type(own_type)))
    if left:
        raise model.error(f"transformers' {counterpart.model_type} has no place for the tensor {min(left)}.")
    if counterpart.has_own_code:
        log.warning(
            "transformers has no class for %s. Add the original's Python files and its auto_map.",
            counterpart.model_type,
        )
    files, token_ids = export_vocabulary(model)
    files["config.json"] = as_json(config | token_ids | {"torch_dtype": _TORCH_TYPES[dtype]})
    return Folder(files, "model.safetensors", {name: from_gguf(each) for name, each in parts.items()})
