"""Lays a GGUF out as a folder that transformers loads."""

import logging
from collections import defaultdict
from collections.abc import Iterator

from nbllm.dtypes import DType
from nbllm.formats.huggingface import Folder, as_json
from nbllm.formats.model_file import ROPE_FACTORS, ModelFile, stays_float32
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.counterparts.counterpart import Counterpart, Link
from nbllm.models.counterparts.layouts import PARAMETERS, FusedExperts, from_gguf, gguf_module, turned
from nbllm.models.hf.settings import counterpart_of, write_settings
from nbllm.models.hf.stacks import unstacked
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.text.exporting import export_vocabulary

log = logging.getLogger(__name__)

_TORCH_TYPES = {DType.F32: "float32", DType.F16: "float16", DType.BF16: "bfloat16"}


def by_source(link: Link, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Yields a link's tensor under each of its names, as transformers saves each expert by itself."""

    def of_expert(number: int) -> StoredTensor:
        return StoredTensor(tensor.shape[1:], tensor.dtype, lambda: tensor.load()[number])

    for number, source in enumerate(link.sources):
        yield source, of_expert(number) if link.has_experts else tensor


def _fused_experts(
    counterpart: Counterpart, size: Hyperparameters, left: dict[str, StoredTensor], dtype: DType
) -> Iterator[tuple[str, StoredTensor]]:
    """Fuses the experts' tensors that no link has taken, and removes them from `left`."""
    fused = counterpart.experts or FusedExperts()
    for number, module, parameter in counterpart.expert_parameters(size):
        parts = PARAMETERS[parameter]
        for ending, suffix, own_type in ((".weight", "", dtype), (".bias", "_bias", DType.F32)):
            names = [gguf_module(number, part) + ending for part in parts]
            whole = gguf_module(number, *parts) + ending
            if whole in left:
                tensor = left.pop(whole).as_type(own_type)
            elif all(name in left for name in names):
                tensor = fused.joined([left.pop(name).as_type(own_type) for name in names])
            else:
                continue
            is_turned = fused.is_transposed and ending == ".weight"
            yield f"{module}.{parameter}{suffix}", turned(tensor) if is_turned else tensor


def export_model(model: ModelFile, dtype: DType) -> Folder:
    """Converts a model to a folder. Matrices become `dtype`, and vectors stay float32 to lose nothing."""
    size = Hyperparameters(model)
    counterpart = counterpart_of(size)
    config = write_settings(counterpart, size)
    left = {name: tensor for name, tensor in unstacked(size).items() if not name.startswith(ROPE_FACTORS)}
    parts = defaultdict(list)
    is_fused = counterpart.experts or "blk.0.ffn_gate_up_exps.weight" in left
    for link in counterpart.links(size):
        if link.has_experts and is_fused:
            continue
        for ending in link.endings:
            tensor = left.pop(link.module + ending, None)
            if tensor is None:
                continue
            if link.layout.is_log_of_negation and not (tensor.floats() < 0).all():
                raise model.error(f"{link.module} is not all negative, which transformers cannot express.")
            own_type = DType.F32 if stays_float32(link.module + ending, tensor.shape) else dtype
            for source, part in by_source(link, tensor):
                parts[source + ending].append((link.layout, part.as_type(own_type)))
    tensors = {name: from_gguf(each) for name, each in parts.items()}
    tensors.update(_fused_experts(counterpart, size, left, dtype))
    if left:
        raise model.error(f"transformers' {counterpart.model_type} has no place for the tensor {min(left)}.")
    if counterpart.has_own_code:
        log.warning(
            "transformers has no class for %s. Add the original's Python files and its auto_map.",
            counterpart.model_type,
        )
    files, token_ids = export_vocabulary(model)
    files["config.json"] = as_json(config | token_ids | {"torch_dtype": _TORCH_TYPES[dtype]})
    return Folder(files, "model.safetensors", tensors)
