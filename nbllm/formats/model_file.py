"""A model as GGUF sees it: typed metadata and named tensors, whatever it was read from."""

from __future__ import annotations

import math
import re
import reprlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gguf import GGUFValue

from nbllm.dtypes import FLOAT_TYPES, DType, Shape, is_readable
from nbllm.errors import NbllmError
from nbllm.formats.stored_tensor import ScaledTensor, StoredTensor

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
POSITIONS = "position_embd.weight"
PER_LAYER_EMBEDDING = "per_layer_token_embd.weight"
PER_LAYER_PROJECTION = "per_layer_model_proj.weight"
#: The setting that counts the last blocks, which only draft tokens for speculative decoding.
DRAFT_LAYERS = "nextn_predict_layers"
#: How the names end of a mixture's router, and of the one row that gates its shared expert.
ROUTER = "ffn_gate_inp.weight"
SHARED_GATE = "ffn_gate_inp_shexp.weight"
CONVOLUTIONS = ("ssm_conv1d.weight", "shortconv.conv.weight")
#: Vectors that a file of a Mamba-2 model has as matrices.
FOLDED_VECTORS = (".ssm_a", ".ssm_d", ".ssm_norm.weight")
#: How the names begin of the tensors that are constants, not parameters.
ROPE_FACTORS = "rope_"


def block_of(name: str) -> int | None:
    """Returns the number of the transformer block that a tensor belongs to."""
    block = re.match(r"blk\.(\d+)\.", name)
    return int(block[1]) if block else None


def stays_float32(name: str, shape: Shape) -> bool:
    """Tells whether a tensor is a vector, bias or convolution, which llama.cpp takes only as float32."""
    return len(shape) == 1 or name.endswith((".bias", SHARED_GATE, *CONVOLUTIONS, *FOLDED_VECTORS))


@dataclass(frozen=True)
class Serving:
    """The template, system prompt and other settings that Ollama keeps beside a model's GGUF."""

    #: The chat template, in Go's template language.
    template: str | None = None
    system: str | None = None
    #: Turns that begin every conversation.
    messages: list[dict[str, str]] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    licenses: list[str] = field(default_factory=list)
    projectors: list[Path] = field(default_factory=list)
    #: Models that propose tokens for this one to check.
    drafts: list[Path] = field(default_factory=list)
    #: The names of Ollama's built-in renderer and parser, and the version of Ollama that is required.
    named: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Respelling:
    """A file's own spelling of what nbllm reads in another way. A copy is written in that spelling."""

    #: The file's own values, with None for a key that it lacked.
    metadata: dict[str, GGUFValue | None]
    #: The file's name for each tensor, by llama.cpp's name.
    tensor_names: dict[str, str]


@dataclass(frozen=True)
class ModelFile:
    #: The name that the user gave, for messages.
    name: str
    metadata: dict[str, GGUFValue]
    tensors: dict[str, StoredTensor]
    #: The model's files, which no output may replace.
    paths: list[Path] = field(default_factory=list)
    #: The tensors that are no part of the text model. They are never read, only copied.
    other_tensors: dict[str, StoredTensor] = field(default_factory=dict)
    respelling: Respelling | None = None
    serving: Serving | None = None
    #: The metadata that the user has asked not to be read. It is only copied.
    ignored: dict[str, GGUFValue] = field(default_factory=dict)

    def as_stored(self) -> ModelFile:
        """Returns the model as it is written: in its own spelling, with all its tensors and keys."""
        spelling = self.respelling or Respelling({}, {})
        respelt = self.metadata | self.ignored | spelling.metadata
        metadata = {key: each for key, each in respelt.items() if each is not None}
        tensors = {spelling.tensor_names.get(name, name): each for name, each in self.tensors.items()}
        for tensor in self.tensors.values():
            tensors |= tensor.companions
        return ModelFile(self.name, metadata, tensors | self.other_tensors, self.paths)

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    @property
    def is_quantized(self) -> bool:
        return any(tensor.dtype not in FLOAT_TYPES for tensor in self.tensors.values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.tensors | self.other_tensors).values())

    def error(self, problem: str) -> NbllmError:
        return NbllmError(f"{self.name}: {problem}")

    def get[Value](self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """Returns a metadata value, checked to be of `kind`. The key must exist unless there is a default."""
        if key not in self.metadata:
            if default is None:
                raise self.error(f"the metadata has no {key}.")
            return default
        value: Any = self.metadata[key].value
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.error(f"{key} is {reprlib.repr(value)}, where one {kind.__name__} was expected.")
        return value

    def get_list(self, key: str, *kinds: type, length: int | None = None) -> list[Any]:
        values = self.get(key, list)
        if values and type(values[0]) not in kinds:  # a GGUF array has one element type
            raise self.error(f"{key} should be a list of {kinds[0].__name__}.")
        if length is not None and len(values) != length:
            raise self.error(f"{key} has {len(values):,} entries, where {length:,} were expected.")
        return values

    def require_readable_tensors(self) -> None:
        for name, tensor in self.tensors.items():
            if not is_readable(tensor.dtype):
                raise self.error(
                    f"{name} is stored as {tensor.dtype.name}, which neither nbllm nor the gguf package "
                    "decodes. Use another quantization of this model."
                )


def with_scales_attached(model: ModelFile) -> ModelFile:
    """Folds each NVFP4 weight's scale tensors into it. `as_stored` parts them again."""
    tensors = dict(model.tensors)
    for name, weight in model.tensors.items():
        if weight.dtype is not DType.NVFP4 or not name.endswith(".weight"):
            continue
        scale = name.removesuffix("weight") + "scale"
        input_scale = name.removesuffix("weight") + "input_scale"
        # In Gemma 4 this scale is a parameter of its own, into which the converter has multiplied NVFP4's.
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
