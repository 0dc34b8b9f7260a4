"""Which blocks have a sliding window, between config.json's list and a GGUF's period."""

from nbllm.models.blocks.attention import sliding_blocks
from nbllm.models.blocks.rotary import LOCAL_BASE, read_base
from nbllm.models.hf.config import Config
from nbllm.models.hyperparameters import Hyperparameters


def read_period(config: Config, usual: int) -> int:
    if not (kinds := config.get("layer_types")):
        return usual
    layers = config["num_hidden_layers"]
    sliding = [kind == "sliding_attention" for kind in kinds]
    for period in (usual, *range(layers + 1)):
        if sliding_blocks(layers, period) == sliding:
            return period
    raise config.error("layer_types does not repeat regularly, which its GGUF cannot express.")


def layer_types(windows: list[int]) -> list[str]:
    return ["sliding_attention" if window else "full_attention" for window in windows]


def require_one_rope(size: Hyperparameters) -> None:
    if size.has(LOCAL_BASE) and read_base(size, LOCAL_BASE) != read_base(size, "rope.freq_base"):
        raise size.refuse(LOCAL_BASE, "and transformers gives all of this model's blocks the same base")
