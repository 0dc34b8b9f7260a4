"""The rounds of tuning that a model or an adapter has had, kept in its metadata."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gguf
import msgspec
import numpy as np

from nbllm.dtypes import Array
from nbllm.formats.model_file import ModelFile

HISTORY_KEY = "nbllm.history"
#: With so many bits for each trained prompt, one in eight other prompts looks trained too.
BITS_FOR_A_PROMPT = 8
#: Larger data gets no such bits, and of more files only so many are listed.
MOST_SKETCHED = 2**16
MOST_SOURCES = 100


class Source(msgspec.Struct, frozen=True):
    """A file that a round has read."""

    name: str
    sha256: str
    #: None for a plain text.
    rows: int | None = None


class Round(msgspec.Struct, frozen=True):
    #: The model's file name, and a digest of its contents.
    base: str
    base_digest: str
    data: list[Source]
    held_out_data: list[Source]
    settings: dict[str, Any]
    steps: int
    system_prompt: str | None
    #: By figure, its value on the held-out data before the round and after it.
    held_out: dict[str, tuple[float, float]]
    #: A bit for the hash of each prompt that trained. A later round holds out only other prompts.
    trained: bytes = b""


def last_part(name: str) -> str:
    """Leaves out the user's folders, which are private."""
    return name.replace("\\", "/").rstrip("/").rpartition("/")[2]


def sketch_of(keys: Array) -> bytes:
    bits = np.zeros(BITS_FOR_A_PROMPT * len(keys), bool)
    bits[keys % len(bits)] = True
    return np.packbits(bits).tobytes()


def may_have_trained(rounds: Sequence[Round], keys: Array) -> Array:
    found = np.zeros(len(keys), bool)
    for sketch in filter(None, (each.trained for each in rounds)):
        bits = np.unpackbits(np.frombuffer(sketch, np.uint8)).view(bool)
        found |= bits[keys % len(bits)]
    return found


def rounds_of(*files: ModelFile) -> list[Round]:
    """Gives the rounds of a model, and then those of its adapters."""
    rounds = []
    for file in files:
        try:
            rounds += msgspec.json.decode(file.get(HISTORY_KEY, str, "[]"), type=list[Round])
        except (msgspec.DecodeError, RecursionError) as error:
            raise file.error(
                f"its {HISTORY_KEY} is damaged ({error}). Use another copy, or remove that key."
            ) from None
    return rounds


def with_rounds(file: ModelFile, later: Sequence[Round]) -> ModelFile:
    if not later:
        return file
    text = msgspec.json.encode([*rounds_of(file), *later]).decode()
    value = gguf.GGUFValue(text, gguf.GGUFValueType.STRING)
    return replace(file, metadata=file.metadata | {HISTORY_KEY: value})
