"""The parts of a GGUF beside its text model: for images, for audio, and for drafting tokens."""

import logging
from dataclasses import replace

from nbllm.formats.model_file import DRAFT_LAYERS, ModelFile, block_of

log = logging.getLogger(__name__)

_BEGINNINGS = {
    "v.": "vision",
    "model.vision_tower.": "vision",
    "mm.": "projector",
    "a.": "audio",
    "mtp.": "draft",
}
#: How the keys end that may have an entry for each block.
_BY_BLOCK = ("head_count_kv", "feed_forward_length", "recurrent_layers")


def _blocks(model: ModelFile) -> tuple[int, int]:
    """Returns the number of blocks, and the number of last ones among them that only draft."""
    prefix = f"{model.architecture}."
    return model.get(f"{prefix}block_count", int, 0), model.get(prefix + DRAFT_LAYERS, int, 0)


def _parts(model: ModelFile) -> dict[str, str]:
    """Maps the name of each tensor outside the text model to the part that it belongs to."""
    total, drafting = _blocks(model)
    parts = {}
    for name in model.tensors | model.other_tensors:
        block = block_of(name)
        if block is not None and total - drafting <= block < total:
            parts[name] = "draft"
        for beginning, part in _BEGINNINGS.items():
            if name.startswith(beginning):
                parts[name] = part
    return parts


def set_apart(model: ModelFile) -> ModelFile:
    """Moves the tensors that are not the text model's to `other_tensors`."""
    parts = _parts(model)
    text = {name: tensor for name, tensor in model.tensors.items() if name not in parts}
    return replace(model, tensors=text, other_tensors={name: model.tensors[name] for name in parts})


def note_other_parts(model: ModelFile, are_kept: bool = True) -> None:
    if parts := _parts(model):
        fate = "are copied unchanged" if are_kept else "are left out"
        kinds = ", ".join(dict.fromkeys(parts.values()))
        log.info(
            "%s has %d tensors beside its text model (%s), which %s.", model.name, len(parts), kinds, fate
        )


def text_model_alone(model: ModelFile) -> ModelFile:
    """Drops the other parts and their settings, and leaves the text model in llama.cpp's spelling."""
    total, drafting = _blocks(model)
    prefix = f"{model.architecture}."
    unwanted = tuple(prefix + each for each in ("vision.", "audio.", "mm.", DRAFT_LAYERS))
    metadata = {key: each for key, each in model.metadata.items() if not key.startswith(unwanted)}
    if drafting:
        for key, each in metadata.items():
            if key == f"{prefix}block_count":
                metadata[key] = replace(each, value=total - drafting)
            elif key.endswith(_BY_BLOCK) and isinstance(each.value, list):
                metadata[key] = replace(each, value=each.value[: total - drafting])
    return replace(model, metadata=metadata, other_tensors={}, respelling=None)
