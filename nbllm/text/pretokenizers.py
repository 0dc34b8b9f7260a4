"""How each family of byte-level BPE vocabularies splits text before merging, by its name in GGUF."""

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

    def build(self) -> Any:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence(
            [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )


_CONTRACTION = r"'(?:[stmd]|re|ve|ll)"
_SIGN = r"[^\s\p{L}\p{N}]"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?{_SIGN}+|{_SPACES}"
_TRIPLES = "[0-9]{3}"


def _llama3_pattern(digits: str) -> str:
    return (
        rf"(?i:{_CONTRACTION})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?{_SIGN}+[\r\n]*|\s*[\r\n]+|{_SPACES}"
    )


# An import takes the first name of the first family that splits as the model's own tokenizer does.
_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral": PreTokenizer(
        (_llama3_pattern(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True
    ),
    "smaug-bpe dbrx": PreTokenizer((_llama3_pattern(r"\p{N}{1,3}"),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer((_llama3_pattern(r"\p{N}"),)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, _TRIPLES)),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _TRIPLES)),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
