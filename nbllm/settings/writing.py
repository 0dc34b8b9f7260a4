"""The settings of the jobs that write a model without training it."""

from dataclasses import dataclass

from nbllm.errors import SettingError
from nbllm.settings.base import DataSource, PathLike, Settings

FORMATS = ("gguf", "hf")
ADAPTER_TYPES = ("f32", "f16", "bf16")
FILE_TYPES = (*ADAPTER_TYPES, "q8_0", "q6_k", "q5_k_m", "q5_1", "q5_0", "q4_k_m", "q4_1", "q4_0")

PRESETS = {
    name: dict(
        zip(
            ("width", "feed_forward", "layers", "heads", "kv_heads", "vocabulary", "context", "tied"),
            values,
            strict=True,
        )
    )
    for name, values in {
        "tiny": (128, 384, 4, 4, 2, 1024, 512, True),
        "135m": (576, 1536, 30, 9, 3, 49152, 8192, True),
        "1b": (2048, 8192, 16, 32, 8, 128256, 8192, True),
        "9b": (4096, 14336, 37, 32, 8, 128256, 8192, False),
    }.items()
}


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(Settings):
    #: The type of the matrices. Vectors stay float32, as llama.cpp expects.
    type: str = "f32"
    #: "gguf" for a file, or "hf" for a transformers or PEFT folder.
    to: str = "gguf"
    #: An adapter of the model, as a GGUF or a PEFT folder, to convert in the model's place.
    lora: PathLike | None = None
    #: Leave out the vision, audio and draft tensors, and write a file of Ollama's as llama.cpp needs it.
    text_only: bool = False
    offline: bool = False

    def __post_init__(self) -> None:
        self._require_one_of("to", FORMATS)
        self._require_one_of("type", ADAPTER_TYPES if self.to == "hf" else FILE_TYPES)


@dataclass(frozen=True, kw_only=True)
class MergeSettings(Settings):
    #: The type of the matrices that change. None is their own, or q8_0 in a quantized model.
    type: str | None = None
    #: Where to write a Modelfile, from which `ollama create` makes a model of the result.
    modelfile: PathLike | None = None
    offline: bool = False

    def __post_init__(self) -> None:
        self._require_one_of("type", FILE_TYPES)


@dataclass(frozen=True, kw_only=True)
class InitSettings(Settings):
    """A random llama model. Each dimension that is None comes from the preset."""

    preset: str = "tiny"
    type: str = "f32"
    seed: int = 0
    #: A text to learn the vocabulary from. Without one, the tokens are single bytes.
    vocabulary_text: DataSource | None = None
    width: int | None = None
    feed_forward: int | None = None
    layers: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    vocabulary: int | None = None
    context: int | None = None
    tied: bool | None = None

    def __post_init__(self) -> None:
        self._require_one_of("preset", tuple(PRESETS))
        self._require_one_of("type", FILE_TYPES)
        self._require_counts("seed", least=0)
        self._require_counts("width", "feed_forward", "layers", "heads", "kv_heads", "context")
        self._require_counts("vocabulary", least=258)  # the bytes, the end marker and one merge
        width, heads, kv_heads = map(self.dimension, ("width", "heads", "kv_heads"))
        if width % (2 * heads):
            raise SettingError("width", f"must be a multiple of twice the {heads} heads, not {width}")
        if heads % kv_heads:
            raise SettingError("kv_heads", f"must divide the {heads} heads, which {kv_heads} does not")

    def dimension(self, name: str) -> int:
        chosen: int | None = getattr(self, name)
        return PRESETS[self.preset][name] if chosen is None else int(chosen)
