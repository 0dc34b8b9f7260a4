"""Byte-pair encoding in its three kinds: over bytes, over characters, and SentencePiece's.

Byte-level vocabularies first split a text with a pre-tokenizer, which a GGUF names by its family.
"""

import logging
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf.vocab import bytes_to_unicode
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from nbllm.dtypes import Array
from nbllm.formats.model_file import ModelFile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreTokenizer:
    """The rules by which a family of byte-level vocabularies splits text before merging."""

    #: The patterns are applied in turn. What a pattern does not match stays a piece too.
    patterns: tuple[str, ...]
    #: A piece that is a token is taken whole, whatever the merges would make of it.
    whole_words: bool = False
    adds_bos: bool = False
    #: The model's own patterns, where llama.cpp's only come close. An import knows the family by them.
    original: tuple[str, ...] = ()

    def build(self, original: bool = False) -> Any:
        patterns = self.original if original and self.original else self.patterns
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, as_bytes])


_CONTRACTION = r"'(?:[stmd]|re|ve|ll)"
# Not (?i:), which would take a long s for an s.
_ANY_CASE_CONTRACTION = r"'(?:[stmdSTMD]|[rRvV][eE]|[lL][lL])"
_SIGN = r"[^\s\p{L}\p{N}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?{_SIGN}+|{_SPACES}"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}+"
_UP_TO_THREE = r"\p{N}{1,3}"
_TRIPLES = "[0-9]{3}"
_FALCON_SIGNS = r"[\p{P}$+<=>^~|`]+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"


def _any_of(ranges: str) -> str:
    """Makes a regular expression's character class from code points in hexadecimal."""
    return "[" + re.sub(r"(\w+) ?", r"\\x{\1}", ranges) + "]"


#: The letters that have a case, as DeepSeek lists them.
_CASED = _any_of(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 388-38A 38C "
    "38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF 1D00-1D2B "
    "1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D "
    "1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 "
    "2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D 212F-2134 2139 213C-213F 2145-2149 214E 2183 "
    "2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E "
    "AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A 10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 "
    "10CC0-10CF2 118A0-118DF 1E900-1E943"
)


def _llama3(digits: str, letters: str = r"\p{L}", after_signs: str = r"[\r\n]*") -> tuple[str]:
    words = rf"{_LEAD}[{letters}]+"
    signs = rf" ?[^\s{letters}\p{{N}}]+{after_signs}"
    return (rf"{_ANY_CASE_CONTRACTION}|{words}|{digits}|{signs}|\s*[\r\n]+|{_SPACES}",)


def _deepseek(exact: bool = False) -> tuple[str, ...]:
    signs = _any_of(f"21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F {3000 if exact else 3001}-3002")
    digits = _DIGIT if exact else _DIGITS
    return r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{signs}+", r"\s+\z", _east_asian(exact), digits


def _deepseek_coder(exact: bool = False) -> tuple[str, ...]:
    return r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _east_asian(exact), _DIGIT


def _east_asian(exact: bool) -> str:
    """llama.cpp finds no white space within a range of characters."""
    characters = _any_of("800-9FA5 AC00-D7FF")
    return f"{characters}+" if exact else rf"[{characters}&&\S]+"


def _deepseek_3(exact: bool = False) -> tuple[str, ...]:
    """llama.cpp does not count the tilde as a symbol."""
    sign = r"[\p{P}\p{S}]" if exact else r"[\p{P}\p{S}&&[^~]]"
    words = _any_of("21-2F 3A-40 5B-60 7B-7E") + rf"[A-Za-z]+|[^\r\n\p{{L}}{sign}]?[\p{{L}}\p{{M}}]+"
    han_and_kana = _any_of("4E00-9FA5 3040-30FF") + "+"
    return _UP_TO_THREE, han_and_kana, rf"{words}| ?{sign}+[\r\n]*|\s*[\r\n]+|{_SPACES}"


def _by_case(digits: str, ending: str = "", exact: bool = False) -> tuple[str]:
    """Words end where capitals begin. llama.cpp knows only ASCII's cases, and takes no mark for a letter."""
    upper = r"[\p{L}&&[^a-z]]"
    lower = r"[\p{L}&&[^A-Z]]"
    if exact:
        upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
        lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return (rf"{words}|{digits}| ?{_SIGN}+[\r\n/]*|\s*[\r\n]+|{_SPACES}",)


_GPT4O = _UP_TO_THREE, f"(?:{_ANY_CASE_CONTRACTION})?"
# An import takes the first name of the first family that splits as the model's own tokenizer does.
_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais granite-docling gigachat a.x-4.0 mellum exaone4 trillion": PreTokenizer(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral lfm2 falcon-h1 midm-2.0": PreTokenizer(
        _llama3(_UP_TO_THREE), whole_words=True, adds_bos=True
    ),
    "smaug-bpe dbrx glm4 chatglm-bpe": PreTokenizer(_llama3(_UP_TO_THREE)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open": PreTokenizer(_llama3(_DIGIT)),
    "seed-coder": PreTokenizer(_llama3(_DIGIT, after_signs="")),
    "minicpm5": PreTokenizer((_UP_TO_THREE, *_llama3(_DIGITS)), whole_words=True),
    "qwen35": PreTokenizer(_llama3(_DIGIT, r"\p{L}\p{M}")),
    "falcon": PreTokenizer(
        (_FALCON_SIGNS, _GPT2, _TRIPLES), original=(_FALCON_SIGNS, _GPT2, _DIGITS, _TRIPLES)
    ),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "tekken": PreTokenizer(
        _by_case(_DIGIT), whole_words=True, adds_bos=True, original=_by_case(_DIGIT, exact=True)
    ),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer(
        _by_case(*_GPT4O), original=_by_case(*_GPT4O, exact=True)
    ),
    "deepseek-llm": PreTokenizer(_deepseek(), original=_deepseek(exact=True)),
    "deepseek-coder": PreTokenizer(_deepseek_coder(), original=_deepseek_coder(exact=True)),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_deepseek_3(), original=_deepseek_3(exact=True)),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, _TRIPLES)),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}


#: The printable letter that stands for each byte in the vocabulary.
BYTE_LETTERS: dict[int, str] = bytes_to_unicode()
_LETTER_BYTES = {letter: bytes([byte]) for byte, letter in BYTE_LETTERS.items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def checked_merges(model: ModelFile, ids: dict[str, int]) -> list[tuple[str, str]]:
    """Returns the merges after checking them, as the library crashes on some that it should refuse."""
    merges = []
    for merge in model.get_list("tokenizer.ggml.merges", str):
        space = merge.find(" ", 1)  # the left token may itself be a space
        left = merge[:space]
        right = merge[space + 1 :]
        if left not in ids or right not in ids or left + right not in ids:
            raise model.error(f"its merge of {left!r} and {right!r} does not fit its vocabulary.")
        merges.append((left, right))
    return merges


def byte_level_tokenizer(model: ModelFile, ids: dict[str, int], family: PreTokenizer) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, checked_merges(model, ids), ignore_merges=family.whole_words))
    tokenizer.pre_tokenizer = family.build()
    return tokenizer


class BytePairEncoder:
    """Byte-level BPE, as in GPT-2, Llama 3 and SmolLM."""

    default_bos = 11
    default_eos = 11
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
        ids = dict(zip(tokens, range(len(tokens)), strict=True))
        self._ids = ids
        if missing := [byte for byte in range(256) if f"<0x{byte:02X}>" not in ids]:
            raise model.error(f"its vocabulary has no token for the byte {missing[0]:#04x}.")
        self._tokenizer = Tokenizer(models.BPE(ids, checked_merges(model, ids), byte_fallback=True))

    def _encode_one(self, text: str) -> Array:
        """Encodes as llama.cpp does: nothing merges across a line end, and a run of newlines is one piece."""
        pieces = re.findall(r"[^\n]+|\n+", text.replace(" ", "▁"))
        ids = []
        for piece, encoding in zip(pieces, self._tokenizer.encode_batch_fast(pieces), strict=True):
            if piece[0] == "\n" and piece in self._ids:
                ids.append(self._ids[piece])
            else:
                ids += encoding.ids
        return np.array(ids, np.int32)

    def encode(self, texts: list[str]) -> list[Array]:
        return [self._encode_one(text) for text in texts]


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
    """SentencePiece BPE with byte fallback, as in Llama 2 and Mistral, run by its own library."""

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
