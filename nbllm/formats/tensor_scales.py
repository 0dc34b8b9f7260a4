"""NVFP4's second level of scales, which a GGUF keeps as a `.scale` tensor beside each `.weight`.

They count as part of the weight's type. A weight that is changed or converted has its true values, and is
written with no scale.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from nbllm.dtypes import Array, DType
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor, piece_rows


@dataclass(frozen=True)
class ScaledTensor(StoredTensor):
    #: One factor, or one for each expert.
    scale: StoredTensor | None = None
    #: That, and the `.input_scale` which only matters where activations are quantized too.
    beside: dict[str, StoredTensor] = field(default_factory=dict)

    @property
    def companions(self) -> dict[str, StoredTensor]:
        return self.beside

    def float_pieces(self) -> Iterator[Array]:
        factors = self.scale.floats() if self.scale else np.ones(1, np.float32)
        height = np.prod(self.shape[:-1]) // len(factors)
        for rows, piece in zip(piece_rows(self.shape), super().float_pieces(), strict=True):
            yield piece * factors[np.array(rows) // height, None]


def with_scales_attached(model: ModelFile) -> ModelFile:
    tensors = dict(model.tensors)
    for name, weight in model.tensors.items():
        if weight.dtype is not DType.NVFP4 or not name.endswith(".weight"):
            continue
        scale, input_scale = (name.removesuffix("weight") + each for each in ("scale", "input_scale"))
        # In Gemma 4 that one is a parameter of its own, into which the converter has multiplied NVFP4's.
        is_parameter = model.architecture == "gemma4" and name.endswith("ffn_down_exps.weight")
        names = [input_scale] if is_parameter else [scale, input_scale]
        beside = {each: tensors.pop(each) for each in names if each in tensors}
        count = weight.shape[0] if len(weight.shape) == 3 else 1
        if scale in beside and beside[scale].shape != (count,):
            raise model.error(
                f"{scale} has the shape {list(beside[scale].shape)}, where [{count}] was expected."
            )
        tensors[name] = ScaledTensor(**vars(weight), scale=beside.get(scale), beside=beside)
    return replace(model, tensors=tensors)
