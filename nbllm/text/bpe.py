"""The two kinds of BPE that the tokenizers library runs: over bytes, and over characters."""

import logging
import re

import numpy as np
from gguf.vocab import bytes_to_unicode
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import Tokenizer, models

from nbllm.dtypes import Array
from nbllm.formats.model_file import ModelFile
from nbllm.text.pretokenizers import PRE_TOKENIZERS, PreTokenizer

log = logging.getLogger(__name__)

#: The printable letter that stands for each byte in the vocabulary.
BYTE_LETTERS: dict[int, str] = bytes_to_unicode()
_LETTER_BYTES = {letter: bytes([byte]) for byte, letter in BYTE_LETTERS.items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def checked_merges(model: ModelFile, ids: dict[str, int]) -> list[tuple[str, str]]:
    """The library crashes on some merges that it should refuse."""
    listed = model.get_list("tokenizer.ggml.merges", str)
    merges = [(merge[: (space := merge.find(" ", 1))], merge[space + 1 :]) for merge in listed]
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            raise model.error(f"its merge of {left!r} and {right!r} does not fit its vocabulary.")
    return merges


def byte_level_tokenizer(model: ModelFile, ids: dict[str, int], family: PreTokenizer) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, checked_merges(model, ids), ignore_merges=family.whole_words))
    tokenizer.pre_tokenizer = family.build()
    return tokenizer


class BytePairEncoder:
    """Byte-level BPE, as in GPT-2, Llama 3 and SmolLM."""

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
        self._size = len(tokens)
        self._has_warned = False
        # Bytes that the vocabulary lacks get ids past its end, so that nothing merges across them.
        ids = {letter: self._size + byte for byte, letter in BYTE_LETTERS.items()}
        ids.update(zip(tokens, range(self._size), strict=True))
        self.family = family
        self._tokenizer = byte_level_tokenizer(model, ids, family)

    def encode(self, texts: list[str]) -> list[Array]:
        return [self._known(each.ids) for each in self._tokenizer.encode_batch_fast(texts)]

    def _known(self, ids: list[int]) -> Array:
        if max(ids, default=0) >= self._size:
            if not self._has_warned:
                log.warning("The vocabulary has no token for some of the text's bytes; they are left out.")
            self._has_warned = True
            ids = [number for number in ids if number < self._size]
        return np.array(ids, np.int32)

    def spell(self, token: str) -> bytes:
        return b"".join(_LETTER_BYTES.get(letter) or letter.encode() for letter in token)


def spell_piece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()


class CharacterPairEncoder:
    """Gemma 4's BPE: merges by rank over characters, with ▁ for a space and bytes for unknown characters."""

    default_bos = -1
    default_eos = -1
    adds_bos = True
    prefix = ""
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


# SentencePiece BPE with byte fallback, as in Llama 2 and Mistral, run by the sentencepiece library.

_Piece = ModelProto.SentencePiece


def scores_of(model: ModelFile, count: int) -> list[float]:
    if "tokenizer.ggml.scores" not in model.metadata:
        return [0.0] * count
    return model.get_list("tokenizer.ggml.scores", float, int, length=count)


def empty_description(adds_space: bool) -> ModelProto:
    description = ModelProto()
    description.trainer_spec.model_type = TrainerSpec.BPE
    description.trainer_spec.byte_fallback = True
    description.normalizer_spec.add_dummy_prefix = adds_space
    description.normalizer_spec.remove_extra_whitespaces = False
    return description


class SentencePieceEncoder:
    default_bos = 1
    default_eos = 2
    adds_bos = True
    spell = staticmethod(spell_piece)

    def __init__(self, model: ModelFile, tokens: list[str]) -> None:
        self._model = model
        self.prefix = " " if model.get("tokenizer.ggml.add_space_prefix", bool, True) else ""
        scores = scores_of(model, len(tokens))
        ids = dict(zip(tokens, range(len(tokens)), strict=True))
        description = empty_description(adds_space=False)
        # The library insists on one unknown piece and all 256 bytes, so it gets a numbering of its own.
        description.pieces.add(piece=" unknown", type=_Piece.UNKNOWN)
        our_ids = [-1]
        for byte in range(256):
            description.pieces.add(piece=f"<0x{byte:02X}>", type=_Piece.BYTE)
            our_ids.append(ids.pop(f"<0x{byte:02X}>", -1))
        for token, number in ids.items():
            if token and "\0" not in token and " " not in token:  # no merge can form any other
                description.pieces.add(piece=token, score=scores[number])
                our_ids.append(number)
        self._our_ids = np.array(our_ids, np.int32)
        try:
            self._processor = SentencePieceProcessor(model_proto=description.SerializeToString())
        except (RuntimeError, ValueError) as error:
            raise model.error(f"its vocabulary is not a valid SentencePiece one ({error}).") from None

    def encode(self, texts: list[str]) -> list[Array]:
        encoded = [self._our_ids[self._processor.encode(text)] for text in texts]
        if any((ids < 0).any() for ids in encoded):
            raise self._model.error(
                "the text has a character for which its vocabulary has no token or bytes."
            )
        return encoded
