"""The settings of the jobs that convert, quantize, merge or make a model."""

import functools
from dataclasses import dataclass
from typing import Annotated

from nbllm.errors import SettingError
from nbllm.settings.base import (
    SEED,
    Count,
    DataSource,
    File,
    PathLike,
    Settings,
    count,
    one_of,
    option,
)
from nbllm.settings.running import BatchSettings, HeldOutSettings, ModelSettings, data_option

FORMATS = ("gguf", "hf")
ADAPTER_TYPES = ("f32", "f16", "bf16")
QUANTIZED_TYPES = (
    *("q8_0", "q6_k", "q5_k_m", "q5_1", "q5_0", "q4_k_m", "q4_1", "q4_0"),
    *("iq4_nl", "iq4_xs", "q3_k_m", "q2_k"),
)
FILE_TYPES = (*ADAPTER_TYPES, *QUANTIZED_TYPES)
#: Each tensor keeps the type that it has in the base.
SAME = "same"
ROUNDING_TOKENS = 16_384

_DIMENSIONS = ("width", "feed_forward", "layers", "heads", "kv_heads", "vocabulary", "context", "tied")
_PRESETS = {
    "tiny": (128, 384, 4, 4, 2, 1024, 512, True),
    "135m": (576, 1536, 30, 9, 3, 49152, 8192, True),
    "1b": (2048, 8192, 16, 32, 8, 128256, 8192, True),
    "9b": (4096, 14336, 37, 32, 8, 128256, 8192, False),
}
PRESETS = {name: dict(zip(_DIMENSIONS, values, strict=True)) for name, values in _PRESETS.items()}

_output = functools.partial(option, heading="Output")
_dimension = functools.partial(option, None, heading="Shape")
_FileType = Annotated[str, one_of(FILE_TYPES)]
MODELFILE = "--modelfile FILE", "Also write a Modelfile, to serve the result with Ollama."


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(ModelSettings):
    #: Vectors stay float32, as llama.cpp expects.
    type: Annotated[str | None, one_of(FILE_TYPES)] = _output(
        None, "--type", "The type of the output's matrices.  [default: f32, but --text-only keeps the types]"
    )
    to: Annotated[str, one_of(FORMATS)] = _output(
        "gguf", "--to", "Write a GGUF file, a transformers folder or a PEFT folder."
    )
    #: A GGUF or a PEFT folder.
    lora: PathLike | None = _output(
        None, "--lora ADAPTER", "Convert this adapter, and not the model. -m names its base."
    )
    #: This leaves out the vision, audio and draft tensors.
    text_only: bool = _output(
        False,
        "--text-only",
        "Leave out the image and sound parts, with which llama.cpp refuses a file from Ollama. "
        "For PEFT, name the tensors as transformers' text-only class does.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.to == "hf" and self.type is not None:
            self._require("type", one_of(ADAPTER_TYPES))


@dataclass(frozen=True, kw_only=True)
class RoundingSettings(HeldOutSettings, BatchSettings):
    """What every job has that rounds a model with data."""

    chunks: Count = data_option(
        None,
        "--chunks N",
        f"Use this many windows of the data to choose the rounding.  [default: {ROUNDING_TOKENS:,} tokens]",
    )
    seed: Annotated[int, SEED] = data_option(
        0, "-s --seed", "The random seed that chooses the windows for rounding and the held-out samples."
    )

    resume: bool = _output(
        False,
        "--resume",
        "Finish a stopped run whose rounded model is in OUTPUT.checkpoints.",
    )


@dataclass(frozen=True, kw_only=True)
class QuantizeSettings(RoundingSettings):
    type: _FileType = _output("q4_k_m", "--type", "The type of the output's matrices.")
    imatrix: File = data_option(
        None, "--imatrix FILE", "An importance matrix from llama.cpp, to use beside the data or without any."
    )
    save_imatrix: File = _output(None, "--save-imatrix FILE", "Also write the data's importance matrix.")


@dataclass(frozen=True, kw_only=True)
class MergeSettings(RoundingSettings):
    type: Annotated[str | None, one_of((SAME, *FILE_TYPES))] = _output(
        None,
        "--type",
        "The type of the whole file.  [default: same, or the smallest types that keep the tuning]",
    )
    modelfile: File = _output(None, *MODELFILE)


@dataclass(frozen=True, kw_only=True)
class InitSettings(Settings):
    """A random llama model. Each dimension that is None comes from the preset."""

    preset: Annotated[str, one_of(PRESETS)] = _output(
        "tiny", "--preset", "A named model shape. The other shape flags override it."
    )
    type: _FileType = _output("f32", "--type", "The type of the output's matrices.")
    vocabulary_text: DataSource | None = _output(
        None, "-f --file FILE", "Learn the vocabulary from this text.  [default: single bytes]"
    )
    seed: Annotated[int, SEED] = _output(0, "-s --seed", "Seeds the weights.")
    width: Annotated[int | None, count(most=2**20)] = _dimension("--width", "The size of the hidden state.")
    feed_forward: Annotated[int | None, count(most=2**20)] = _dimension(
        "--feed-forward", "The size of the feed-forward layer."
    )
    layers: Annotated[int | None, count(most=2**14)] = _dimension("--layers", "Transformer blocks.")
    heads: Annotated[int | None, count(most=2**14)] = _dimension("--heads", "Query heads.")
    kv_heads: Annotated[int | None, count(most=2**14)] = _dimension("--kv-heads", "Key and value heads.")
    #: The least is the bytes, the end marker and one merge.
    vocabulary: Annotated[int | None, count(least=258, most=2**22)] = _dimension(
        "--vocab-size", "Tokens in the vocabulary."
    )
    context: Annotated[int | None, count(most=2**32 - 1)] = _dimension(
        "-c --ctx-size", "The context length to store in the model's metadata."
    )
    tied: bool | None = _dimension("--tied/--untied", "Use the embedding as the output head, or not.")

    def __post_init__(self) -> None:
        super().__post_init__()
        width, heads, kv_heads = map(self.dimension, ("width", "heads", "kv_heads"))
        if width % (2 * heads):
            raise SettingError("width", f"must be a multiple of twice the {heads} heads, not {width}")
        if heads % kv_heads:
            raise SettingError("kv_heads", f"must divide the {heads} heads, which {kv_heads} does not")

    def dimension(self, name: str) -> int:
        chosen: int | None = getattr(self, name)
        return PRESETS[self.preset][name] if chosen is None else int(chosen)
