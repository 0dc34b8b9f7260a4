"""A llama model with random weights, to train from scratch or to benchmark."""

import zlib
from collections.abc import Iterator

import gguf
import numpy as np

from nbllm.dtypes import Array, DType, Shape
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor, piece_rows
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.settings import InitSettings
from nbllm.text.vocabulary import new_vocabulary

STANDARD_DEVIATION = 0.02


def _shapes(size: Hyperparameters, tied: bool) -> dict[str, Shape]:
    width, kv_width = size.width, size.kv_heads * size.head_size
    block = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (size.feed_forward, width),
        "ffn_up": (size.feed_forward, width),
        "ffn_down": (width, size.feed_forward),
    }
    return {
        "token_embd": (size.vocabulary, width),
        **{f"blk.{layer}.{name}": shape for layer in range(size.layers) for name, shape in block.items()},
        "output_norm": (width,),
        **({} if tied else {"output": (size.vocabulary, width)}),
    }


def _random_tensor(name: str, shape: Shape, seed: int) -> StoredTensor:
    def draw() -> Iterator[Array]:
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
        for rows in piece_rows(shape):
            yield generator.standard_normal((len(rows), shape[1]), np.float32) * np.float32(
                STANDARD_DEVIATION
            )

    return (
        StoredTensor.of(np.ones(shape)) if len(shape) == 1 else StoredTensor.streamed(shape, DType.F32, draw)
    )


def random_model(settings: InitSettings, vocabulary_text: str | None = None) -> ModelFile:
    names = ("vocabulary", "context", "layers", "width", "feed_forward", "heads", "kv_heads")
    chosen = {name: settings.dimension(name) for name in names}
    head_size = chosen["width"] // chosen["heads"]
    size = Hyperparameters(
        **chosen, head_size=head_size, rope_size=head_size, norm_epsilon=1e-5, rope_base=10_000.0
    )
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_type("model")
    writer.add_name(f"nbllm {settings.preset}")
    size.write(writer)
    new_vocabulary(writer, size.vocabulary, vocabulary_text)
    shapes = _shapes(size, tied=bool(settings.dimension("tied")))
    tensors = {f"{name}.weight": _random_tensor(name, shape, settings.seed) for name, shape in shapes.items()}
    return ModelFile("The new model", writer.kv_data[0], tensors)
