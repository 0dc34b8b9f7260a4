"""Reads a model as if its metadata were different, on the user's word."""

import logging
import reprlib
import struct
from collections.abc import Collection, Mapping
from dataclasses import replace

from gguf import GGUFValue, GGUFValueType

from nbllm.formats.gguf_reader import SCALAR_FORMATS
from nbllm.formats.model_file import ModelFile

log = logging.getLogger(__name__)

_TYPES = {
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    bool: GGUFValueType.BOOL,
    str: GGUFValueType.STRING,
}


def typed(value: float | str) -> GGUFValue:
    """Wraps a value in the GGUF type that llama.cpp expects of most keys."""
    return GGUFValue(value, _TYPES[type(value)])


def _in_place_of(model: ModelFile, key: str, value: float | str) -> GGUFValue:
    """Wraps a new value in the key's own type, since llama.cpp refuses a key of another type."""
    old = model.metadata.get(key, typed(value))
    if type(old.value) is not type(value):
        raise model.error(
            f"{key} is {reprlib.repr(old.value)}, of the type {type(old.value).__name__}. "
            "--override-kv can change a value but not its type, and no list."
        )
    if not isinstance(value, str):
        try:
            struct.pack(f"<{SCALAR_FORMATS[old.type]}", value)
        except struct.error:
            raise model.error(f"{key} is stored as {old.type.name}, which cannot hold {value}.") from None
    return replace(old, value=value)


def overridden(model: ModelFile, values: Mapping[str, float | str]) -> ModelFile:
    """Overrides metadata values. A copy is written with the new ones, as it was trained with them."""
    changes = {key: _in_place_of(model, key, value) for key, value in values.items()}
    for key, value in values.items():
        was = reprlib.repr(model.metadata[key].value) if key in model.metadata else "no such key"
        log.info("%s: %s is read as %s. The file has %s.", model.name, key, reprlib.repr(value), was)
    respelling = model.respelling
    if respelling:  # otherwise a copy would get the stored values back
        theirs = respelling.metadata.get("general.architecture")
        prefix = f"{theirs.value if theirs else model.architecture}."
        stored = {key.replace(f"{model.architecture}.", prefix, 1): each for key, each in changes.items()}
        respelling = replace(respelling, metadata=respelling.metadata | dict.fromkeys(changes) | stored)
    return replace(model, metadata=model.metadata | changes, respelling=respelling)


def ignoring(model: ModelFile, keys: Collection[str]) -> ModelFile:
    """Hides metadata keys from the readers, and keeps them for a copy."""
    ignored = {key: each for key, each in model.metadata.items() if key in keys}
    metadata = {key: each for key, each in model.metadata.items() if key not in keys}
    return replace(model, metadata=metadata, ignored=model.ignored | ignored)
