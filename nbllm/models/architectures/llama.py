"""Llama 1 to 3, and the models that share their shape: Mistral, SmolLM and TinyLlama."""

from nbllm.formats.stored_tensor import StoredTensor
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import Blocks
from nbllm.models.hyperparameters import Hyperparameters

TRANSFORMERS_TYPES = ("llama", "mistral")


def forward(blocks: Blocks) -> Tensor:
    x = blocks.embedding()
    for layer in blocks.layers():
        x = blocks.self_attention(layer, blocks.rms_norm(f"{layer}.attn_norm", x), residual=x)
        x = blocks.gated_feed_forward(layer, blocks.rms_norm(f"{layer}.ffn_norm", x), residual=x)
    return blocks.rms_norm("output_norm", x)


def from_transformers(name: str, tensor: StoredTensor, size: Hyperparameters) -> StoredTensor:
    """transformers rotates dimension i of a head with i + D/2. A llama GGUF makes the two neighbours."""
    if not name.endswith(("attn_q.weight", "attn_k.weight")):
        return tensor
    halves = (-1, 2, size.head_size // 2, size.width)
    return StoredTensor(
        tensor.shape, tensor.dtype, lambda: tensor.load().reshape(halves).swapaxes(1, 2).reshape(tensor.shape)
    )
