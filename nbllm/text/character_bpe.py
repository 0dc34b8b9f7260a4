"""Gemma 4's BPE: merges by rank over characters, with ▁ for a space and bytes for unknown characters."""

import re

import numpy as np
from tokenizers import Tokenizer, models

from nbllm.dtypes import Array
from nbllm.formats.model_file import ModelFile
from nbllm.text.bpe import checked_merges

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def spell_piece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()


class CharacterPairEncoder:
    default_bos, default_eos, adds_bos, prefix = -1, -1, True, ""
    spell = staticmethod(spell_piece)

    def __init__(self, model: ModelFile, tokens: list[str]) -> None:
        self._ids = ids = dict(zip(tokens, range(len(tokens)), strict=True))
        if missing := [byte for byte in range(256) if f"<0x{byte:02X}>" not in ids]:
            raise model.error(f"its vocabulary has no token for the byte {missing[0]:#04x}.")
        self._tokenizer = Tokenizer(models.BPE(ids, checked_merges(model, ids), byte_fallback=True))

    def _encode_one(self, text: str) -> Array:
        """As in llama.cpp, nothing merges across a line's end, and a run of newlines is taken whole."""
        pieces = re.findall(r"[^\n]+|\n+", text.replace(" ", "▁"))
        encoded = zip(pieces, self._tokenizer.encode_batch_fast(pieces), strict=True)
        ids = ([self._ids[x]] if x[0] == "\n" and x in self._ids else each.ids for x, each in encoded)
        return np.array([number for each in ids for number in each], np.int32)

    def encode(self, texts: list[str]) -> list[Array]:
        return [self._encode_one(text) for text in texts]
