"""How each family of byte-level BPE vocabularies splits text before merging, by its name in GGUF."""

import re
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizer:
    #: Applied in turn. What a pattern does not match stays a piece too.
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
    """A class of characters, from their code points in hexadecimal."""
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


def _llama3(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    words = rf"{_LEAD}[{letters}]+"
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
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
    "gpt-2 phi-2 mpt olmo jais granite-docling": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral lfm2": PreTokenizer(
        _llama3(_UP_TO_THREE), whole_words=True, adds_bos=True
    ),
    "smaug-bpe dbrx": PreTokenizer(_llama3(_UP_TO_THREE)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer(_llama3(_DIGIT)),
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
    "gpt-4o llama4": PreTokenizer(_by_case(*_GPT4O), original=_by_case(*_GPT4O, exact=True)),
    "deepseek-llm": PreTokenizer(_deepseek(), original=_deepseek(exact=True)),
    "deepseek-coder": PreTokenizer(_deepseek_coder(), original=_deepseek_coder(exact=True)),
    "deepseek-v3": PreTokenizer(_deepseek_3(), original=_deepseek_3(exact=True)),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, _TRIPLES)),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
