"""Models in which blocks with a sliding window take turns with blocks that see every earlier token."""

from dataclasses import replace

from nbllm.models.blocks.core import Blocks
from nbllm.models.blocks.rotary import LOCAL_BASE, Rope, read_base
from nbllm.models.hyperparameters import PATTERN, WINDOW, Hyperparameters


def sliding_blocks(layers: int, period: int) -> list[bool]:
    """The last block of each period sees everything."""
    return [not period or number % period < period - 1 for number in range(layers)]


def windows(size: Hyperparameters, usual_period: int, usual_window: int | None = None) -> list[int]:
    """Each block's, or 0. The pattern is a period, or a flag for each block."""
    window = size.count(WINDOW, usual_window, least=0)
    if size.is_list(PATTERN):
        return [window * slides for slides in size.by_layer(PATTERN, least=0, most=1)]
    period = size.count(PATTERN, usual_period, least=0)
    return [window * slides for slides in sliding_blocks(size.layers, period)]


def local_rope(blocks: Blocks, wide: Rope) -> Rope:
    """For the sliding blocks, where they have the others' RoPE unless the file gives them a base."""
    if not blocks.size.has(LOCAL_BASE):
        return wide
    return Rope(blocks, halves=True, settings=replace(wide.settings, base=read_base(blocks.size, LOCAL_BASE)))
