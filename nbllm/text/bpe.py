"""Byte-level BPE, as in GPT-2, Llama 3 and SmolLM, run by the tokenizers library."""

import logging

import numpy as np
from gguf.vocab import bytes_to_unicode
from tokenizers import Tokenizer, models

from nbllm.dtypes import Array
from nbllm.formats.model_file import ModelFile
from nbllm.text.pretokenizers import PRE_TOKENIZERS

log = logging.getLogger(__name__)

#: The printable letter that stands for each byte in the vocabulary.
BYTE_LETTERS: dict[int, str] = bytes_to_unicode()
_LETTER_BYTES = {letter: bytes([byte]) for byte, letter in BYTE_LETTERS.items()}


def checked_merges(model: ModelFile, ids: dict[str, int]) -> list[tuple[str, str]]:
    """The library crashes on some merges that it should refuse."""
    listed = model.get_list("tokenizer.ggml.merges", str)
    merges = [(merge[: (space := merge.find(" ", 1))], merge[space + 1 :]) for merge in listed]
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            raise model.error(f"its merge of {left!r} and {right!r} does not fit its vocabulary.")
    return merges


class BytePairEncoder:
    default_bos = default_eos = 11
    prefix = ""

    def __init__(self, model: ModelFile, tokens: list[str]) -> None:
        name = model.get("tokenizer.ggml.pre", str, "")
        if not name:
            log.warning(
                "%s does not name its pre-tokenizer, so its tokens may not be those it was trained on, "
                "here and in llama.cpp. Convert it again from the original.",
                model.name,
            )
        family = PRE_TOKENIZERS.get(name or "default")
        if family is None:
            raise model.error(
                f"its pre-tokenizer {name!r} is unknown. Known: {', '.join(sorted(PRE_TOKENIZERS))}."
            )
        self.adds_bos = family.adds_bos
        self._size, self._has_warned = len(tokens), False
        # Bytes that the vocabulary lacks get ids past its end, so that nothing merges across them.
        ids = {letter: self._size + byte for byte, letter in BYTE_LETTERS.items()}
        ids.update(zip(tokens, range(self._size), strict=True))
        self.family = family
        self._tokenizer = Tokenizer(
            models.BPE(ids, checked_merges(model, ids), ignore_merges=family.whole_words)
        )
        self._tokenizer.pre_tokenizer = family.build()

    def encode(self, texts: list[str]) -> list[Array]:
        encoded = [np.array(each.ids, np.int32) for each in self._tokenizer.encode_batch_fast(texts)]
        if not self._has_warned and any((ids >= self._size).any() for ids in encoded):
            log.warning("The vocabulary has no token for some of the text's bytes; they are left out.")
            self._has_warned = True
        return [ids[ids < self._size] for ids in encoded]

    def spell(self, token: str) -> bytes:
        return b"".join(_LETTER_BYTES.get(letter) or letter.encode() for letter in token)
