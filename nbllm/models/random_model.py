"""A llama model with random weights, to train from scratch or to benchmark."""

import zlib
from collections.abc import Iterator

import numpy as np

from nbllm.dtypes import Array, DType, Shape
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor, piece_rows
from nbllm.models.hyperparameters import RMS_EPSILON, new_metadata
from nbllm.settings import InitSettings
from nbllm.text.vocabulary import new_vocabulary

STANDARD_DEVIATION = 0.02


def _shapes(settings: InitSettings) -> dict[str, Shape]:
    width = settings.dimension("width")
    feed_forward = settings.dimension("feed_forward")
    vocabulary = settings.dimension("vocabulary")
    kv_width = width // settings.dimension("heads") * settings.dimension("kv_heads")
    block = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (feed_forward, width),
        "ffn_up": (feed_forward, width),
        "ffn_down": (width, feed_forward),
    }
    shapes: dict[str, Shape] = {"token_embd": (vocabulary, width)}
    for layer in range(settings.dimension("layers")):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    shapes["output_norm"] = (width,)
    if not settings.dimension("tied"):
        shapes["output"] = (vocabulary, width)
    return shapes


def _random_tensor(name: str, shape: Shape, seed: int) -> StoredTensor:
    def draw() -> Iterator[Array]:
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
        for rows in piece_rows(shape):
            normal = generator.standard_normal((len(rows), shape[1]), np.float32)
            yield normal * np.float32(STANDARD_DEVIATION)

    if len(shape) == 1:
        return StoredTensor.of(np.ones(shape))
    return StoredTensor.streamed(shape, DType.F32, draw)


def random_model(settings: InitSettings, vocabulary_text: str | None = None) -> ModelFile:
    size = settings.dimension
    shapes = _shapes(settings)
    head_size = size("width") // size("heads")
    dimensions = {
        "vocab_size": size("vocabulary"),
        "context_length": size("context"),
        "block_count": size("layers"),
        "embedding_length": size("width"),
        "feed_forward_length": size("feed_forward"),
        "attention.head_count": size("heads"),
        "attention.head_count_kv": size("kv_heads"),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
    }
    constants = {RMS_EPSILON: 1e-5, "rope.freq_base": 10_000.0, "rope.dimension_count": head_size}
    writer = new_metadata("llama", f"nbllm {settings.preset}", dimensions | constants)
    new_vocabulary(writer, size("vocabulary"), vocabulary_text)
    tensors = {f"{name}.weight": _random_tensor(name, shape, settings.seed) for name, shape in shapes.items()}
    return ModelFile("The new model", writer.kv_data[0], tensors)
