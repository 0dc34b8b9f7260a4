"""The text models of Qwen's vision families, for which transformers has no class with a head.

On text each is its sibling without vision, so it is exported as that. Two more keys in the configuration keep
what llama.cpp needs for images, and tell an import which of the two it is.
"""

from dataclasses import replace
from typing import Any

from nbllm.models.blocks.rotary import SECTIONS, still_pairs
from nbllm.models.counterparts.counterpart import Config, Counterpart, Entries
from nbllm.models.hyperparameters import Hyperparameters

#: The number of blocks to which an image adds further features.
DEEPSTACK = "n_deepstack_layers"
_SECTIONS = "mrope_section"
_MOST_PAIRS = 512


def read_sections(config: Config, usual: tuple[int, ...], interleaved: bool) -> list[int]:
    sections = [*map(int, config.rope().get(_SECTIONS) or config.get(_SECTIONS) or usual), 0][:4]
    pairs = min(sum(sections), _MOST_PAIRS)
    if still := still_pairs(sections, pairs, interleaved):
        config.note(
            f"transformers turns all {pairs} of RoPE's pairs. "
            f"A GGUF leaves {len(still)} slow ones still, here and in llama.cpp."
        )
    return sections


def with_vision(
    sibling: Counterpart,
    model_types: tuple[str, ...],
    sections: tuple[int, ...],
    interleaved: bool,
    **defaults: Any,
) -> tuple[Counterpart, ...]:
    """Derives the counterparts of a vision family from that of its sibling without vision."""

    def read(config: Config) -> Entries:
        stacked = config.section("vision_config").get("deepstack_visual_indexes")
        count = len(stacked) if stacked else config.get(DEEPSTACK)
        return {SECTIONS: read_sections(config, sections, interleaved), DEEPSTACK: count and int(count)}

    def write(size: Hyperparameters) -> Entries:
        return {_SECTIONS: size.numbers(SECTIONS)[:3], DEEPSTACK: size.count(DEEPSTACK, 0, least=0) or None}

    text = replace(sibling, read=read, write=write, marker=_SECTIONS)
    whole = replace(text, marker="", defaults=sibling.defaults | defaults, other_parts=("visual.",))
    return text, *(replace(whole, model_type=each) for each in model_types)
